"""Local and bucket paths, the cache directory, and atomic writes of files and directories."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from storygen_jax.errors import StorygenError


def get_cache_directory() -> Path:
    """Returns `$STORYGEN_CACHE`, or else `storygen-jax` under `$XDG_CACHE_HOME` or `~/.cache`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "storygen-jax"
    return Path(os.environ.get("STORYGEN_CACHE") or default)


def is_remote_path(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` has a URL scheme."""
    return "://" in os.fspath(path)


def parse_path(name: str | os.PathLike[str]) -> Path:
    """Converts `name` to a local `Path`, or for a gs:// URL to a Path-compatible `etils.epath.Path`."""
    if not is_remote_path(name):
        return Path(name)
    if not os.fspath(name).startswith("gs://"):
        raise StorygenError(f"unsupported path {name}: expected a local path or a gs:// URL")
    from etils import epath

    return cast(Path, epath.Path(name))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary local path, which is moved or uploaded to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=None if is_remote_path(path) else path.parent, prefix=".partial-"
    ) as directory:
        temporary_path = Path(directory) / path.name
        try:
            yield temporary_path
        except OSError as error:
            # A failed write, as on a full disk, names no file or one that is about to be deleted.
            if error.errno and Path(directory).name in str(error.filename or directory):
                error.filename = os.fspath(path)
            raise
        if is_remote_path(path):
            upload_path(temporary_path, path)
        else:
            temporary_path.replace(path)


def upload_path(source: Path, target: Path) -> None:
    """Copies the local file or directory `source` to `target` in a bucket.

    Bucket writes are atomic only per file, so the top-level files, which identify the directory's contents,
    are uploaded last.
    """
    if source.is_file():
        target.write_bytes(source.read_bytes())
        return
    target.mkdir(parents=True, exist_ok=True)
    for entry in sorted(source.iterdir(), key=Path.is_file):
        upload_path(entry, target / entry.name)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Writes `text` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding=encoding)


def read_json_file(path: Path) -> Any:
    """Parses the program-generated JSON file at `path`. User-provided files are read by `data.files`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise StorygenError(f"{path} is damaged (invalid JSON): {error}") from None


def compute_sha256(value: Any, serialize: Callable[[Any], str] = json.dumps) -> str:
    """Returns the SHA-256 hex digest of `serialize(value)`.

    Runs store some of these digests, so a caller's serialization must never change.
    """
    return hashlib.sha256(serialize(value).encode()).hexdigest()


def require_nonexistent(path: Path) -> None:
    """Raises `StorygenError` if `path` exists."""
    if path.exists():
        raise StorygenError(f"{path} exists already; choose a different path")
