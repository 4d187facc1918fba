"""Reads user files as bytes, text or lines. Errors name the file and the line."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from storygen_jax.common_types import PathLike
from storygen_jax.errors import StorygenError, require
from storygen_jax.text.tokenization import ANSI_ESCAPE

MAX_FILE_BYTES = 2**30
MAX_LINE_CHARS = 1_000_000
_GZIP_SIGNATURE = b"\x1f\x8b"
# Almost any bytes decode as Windows-1252, and statistical detectors misread short or mostly ASCII files.
# These sequences are the result of decoding another encoding, and are rare in Western European text.
_MOJIBAKE = re.compile(
    r"""(?=[^\0-\x7f])(?:
        [À-ÿ]{3} | [^\0-\x7f\s‘’“”«»…–—•·]{4}          # Cyrillic, Greek and multi-byte encodings
        | (?<!\w)(?!çà|Çà)[À-ÿ]{2}(?!\w)
        | [ÂÃ][\xa0-¿] | â€                             # UTF-8 with an invalid byte elsewhere
        | (?<=[a-z])[À-ÞŠŒŽŸ] | (?<=[a-z][.,!?])[ÓÕ]     # Mac Roman
        | [ÒÔ][A-Z][a-z] | (?<=[a-z])‘(?!\w)
        | (?<=[^\W\d]{2})[‚ƒˆ‰˜¤¥¦¨¬¯±³¸¹¼¾]             # Central European and DOS code pages
        | [ƒ†‡ˆ‰˜¢£¤¥¦¨¬¯³¸¹¼¾][^\W\d] | (?<=[a-z])[¡¿][^\s]
    )""",
    re.VERBOSE,
)
_LEADING_ZERO_WIDTH = re.compile("^[\ufeff\u200b-\u200f\u2060]+", re.MULTILINE)


def read_bytes(path: Path) -> bytes:
    """Returns the content of the file or pipe at `path`, decompressed if it is gzip."""
    size_message = f"{path} is larger than {MAX_FILE_BYTES:,} bytes; split the file."
    with _translate_read_errors(path):
        require(not path.is_dir(), f"{path} is a directory; specify the files in it.")
        require(path.stat().st_size <= MAX_FILE_BYTES, size_message)
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_SIGNATURE) else file
            content = io.BytesIO()
            while chunk := stream.read(2**20):
                content.write(chunk)
                require(content.tell() <= MAX_FILE_BYTES, size_message)
    return content.getvalue()


def decode_text(content: bytes, path: Path, encoding: str | None) -> str:
    """Converts the `content` of `path` to text whose lines end in a line feed.

    Args:
        content: Bytes of the file.
        path: File to name in messages.
        encoding: Encoding of a file without a byte-order mark. None selects UTF-8, else Windows-1252.

    Returns:
        The text, without byte-order marks and terminal colour codes.
    """
    # Unlike a statistical detector, this never reads valid UTF-8 as another encoding.
    from bs4.dammit import UnicodeDammit

    with _translate_read_errors(path, encoding):
        "".encode(encoding or "utf-8")
    if not content:
        return ""
    encodings = [encoding.lower()] if encoding else ["utf-8", "cp1252"]
    decoded = UnicodeDammit(content, user_encodings=encodings)
    text = decoded.unicode_markup or ""
    require(
        decoded.original_encoding in (decoded.detector.sniffed_encoding, *encodings) and "\0" not in text,
        f"{path} is not {' or '.join(encodings)} text. Set --encoding (such as utf-16-le), "
        "or save the file as UTF-8.",
    )
    if not encoding and decoded.original_encoding == "cp1252":
        if match := _MOJIBAKE.search(text):
            line_number = text.count("\n", 0, match.start()) + 1
            excerpt = text[max(match.start() - 10, 0) : match.end() + 10]
            raise StorygenError(
                f"{path}, line {line_number}: not UTF-8, and as cp1252 it reads {excerpt!r}. Set --encoding "
                "(such as cp1251, cp1250, shift_jis, mac_roman or cp1252), or save the file as UTF-8."
            )
        logging.getLogger(__name__).warning(
            f"note: {path} is not UTF-8, so it is read as cp1252; --encoding selects another encoding"
        )
    # Invisible characters would hide a header or list marker. Concatenated files repeat the byte-order mark.
    text = _LEADING_ZERO_WIDTH.sub("", ANSI_ESCAPE.sub("", text)).replace("\r\n", "\n")
    # Among line feeds, a lone carriage return is part of a line: splitting there would misalign items.
    return text if "\n" in text.rstrip() else text.replace("\r", "\n")


def split_lines(text: str) -> list[str]:
    """Splits `text` at line feeds only, unlike `str.splitlines`."""
    return text.removesuffix("\n").split("\n") if text else []


def read_lines(path: PathLike, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yields (1-based line number, text without newline) for each line of `path`, blank ones included."""
    path = Path(path)
    for line_number, line in enumerate(split_lines(decode_text(read_bytes(path), path, encoding)), 1):
        yield line_number, validate_line_length(line, path, line_number)


def stream_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yields lines like `read_lines`, with no file size limit. `encoding` defaults to UTF-8."""
    open_file = gzip.open if path.suffix == ".gz" else open
    encoding = encoding or "utf-8"
    line_number = 0
    with _translate_read_errors(path, encoding), open_file(path, "rt", encoding=encoding) as file:
        try:
            while line := file.readline(MAX_LINE_CHARS + 1):
                if "\0" in line:
                    raise UnicodeError("contains NUL characters, which suggests UTF-16")
                line_number += 1
                line = validate_line_length(line.removesuffix("\n"), path, line_number)
                yield line_number, line.removeprefix("\ufeff")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # The decoder reads one buffer ahead.
                line_number += error.object[: error.start].count(b"\n")
            raise StorygenError(
                f"{path}, line {line_number + 1}: not {encoding} text ({getattr(error, 'reason', error)}). "
                "Set --encoding (such as cp1252 or utf-16), or save the file as UTF-8."
            ) from None


def validate_line_length(line: str, path: Path, line_number: int) -> str:
    """Returns `line`, or raises an error that names `path` and `line_number` if it is too long."""
    if len(line) > MAX_LINE_CHARS:
        raise StorygenError(f"{path}, line {line_number}: longer than {MAX_LINE_CHARS:,} characters.")
    return line


@contextmanager
def _translate_read_errors(path: Path, encoding: str | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise StorygenError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except LookupError:
        raise StorygenError(f"Unknown --encoding {encoding!r}; try utf-8, cp1252 or utf-16.") from None
