"""Downloads public corpora, and gives instructions for those that require registration."""

import shutil
import tarfile
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from storygen_jax.errors import StorygenError, require
from storygen_jax.storage import is_remote_path, write_atomically

CORPUS_SOURCES = {
    "vist": (
        "https://visionandlanguage.net/VIST/json_files/story-in-sequence/SIS-with-labels.tar.gz",
        [f"{split}.story-in-sequence.json" for split in ("train", "val", "test")],
    ),
    "conceptnet": (
        "https://s3.amazonaws.com/conceptnet/downloads/2019/edges/conceptnet-assertions-5.7.0.csv.gz",
        ["conceptnet-assertions-5.7.0.csv.gz"],
    ),
}
REGISTRATION_INSTRUCTIONS = (
    "fill in the form at https://cs.rochester.edu/nlp/rocstories, and follow the emailed links"
)
GATED_CORPORA = {
    "roc_stories": "Save both CSV files, spring 2016 and winter 2017, and pass them to --data",
    "story_cloze": "Save the 2016 validation and test CSV files, for `train --config=judge` and `judge`",
}
GZIP_MAGIC = b"\x1f\x8b"
TIMEOUT_SECONDS = 60


def download(name: str, output: str | Path, url: str | None = None) -> list[Path]:
    """Downloads the files of a corpus, skipping those that already exist.

    Args:
        name: "vist" or "conceptnet". "roc_stories" and "story_cloze" raise an error with
            registration instructions.
        output: Local output directory.
        url: Mirror to use instead of the default URL.

    Returns:
        The paths of the corpus files.
    """
    if name in GATED_CORPORA:
        raise StorygenError(
            f"{name} requires registration: {REGISTRATION_INSTRUCTIONS}. {GATED_CORPORA[name]}."
        )
    require(
        name in CORPUS_SOURCES,
        f"unknown corpus {name!r}; choose from {', '.join([*CORPUS_SOURCES, *GATED_CORPORA])}",
    )
    require(not is_remote_path(output), f"downloads require a local --output, got {output}")
    default_url, filenames = CORPUS_SOURCES[name]
    url = url or default_url
    paths = [Path(output) / filename for filename in filenames]
    if not (missing_paths := [path for path in paths if not path.exists()]):
        return paths
    Path(output).mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=output, prefix=".partial-") as temporary_directory:
            archive = _fetch_archive(url, Path(temporary_directory) / "archive")
            if name == "vist":
                _extract_files(archive, missing_paths)
            else:
                archive.replace(paths[0])
    except (OSError, EOFError, HTTPException, ValueError, tarfile.TarError, zlib.error) as error:
        raise StorygenError(f"could not download {url}: {error}") from None
    return paths


def _fetch_archive(url: str, path: Path) -> Path:
    """Saves `url` to `path` and returns `path`. Rejects a truncated or non-gzip response."""
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        content_length = int(response.headers.get("Content-Length", 0))
        with tqdm.wrapattr(
            file, "write", total=content_length or None, desc="downloading", delay=1
        ) as progress_file:
            shutil.copyfileobj(response, progress_file)
    require(
        path.stat().st_size >= content_length,
        f"the connection closed early; expected {content_length:,} bytes",
    )
    with path.open("rb") as file:
        require(file.read(2) == GZIP_MAGIC, "the response is not a gzip file")
    return path


def _extract_files(archive: Path, paths: list[Path]) -> None:
    """Extracts the members whose base names match `paths`. Member paths never determine the destination."""
    with tarfile.open(archive) as tar:
        members = {Path(member.name).name: member for member in tar if member.isfile()}
        for path in paths:
            source = tar.extractfile(members[path.name]) if path.name in members else None
            if source is None:
                raise StorygenError(f"the archive contains no {path.name}")
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                shutil.copyfileobj(source, file)
