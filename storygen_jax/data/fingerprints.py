"""Fingerprints of the stories that a model was trained and validated on. They contain no text."""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from storygen_jax.errors import StorygenError
from storygen_jax.storage import write_atomically

FINGERPRINTS_FILENAME = "story_fingerprints.npz"
# With 500,000 training stories, one unrelated story in 500 million matches by chance.
FINGERPRINT_BYTES = 6

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_NON_ALPHANUMERIC_ASCII = bytes(code for code in range(128) if not chr(code).isalnum())


def make_identity_key(text: str) -> bytes:
    """Returns the case-folded letters and digits of `text`, which reformatting leaves unchanged."""
    if not text.isascii():
        text = _NON_ALPHANUMERIC.sub("", text)
    return text.casefold().encode().translate(None, _NON_ALPHANUMERIC_ASCII)


def compute_story_fingerprint(sentences: Iterable[str]) -> bytes:
    """Hashes a story's `sentences`. Runs store the result, so the definition must never change."""
    return hashlib.blake2b(make_identity_key("".join(sentences)), digest_size=FINGERPRINT_BYTES).digest()


@dataclass(frozen=True)
class StoryFingerprints:
    """The stories that a model and the models that it was fine-tuned from have used.

    Attributes:
        train: Fingerprints of the training stories.
        validation: Fingerprints of the stories that selected a checkpoint.
        is_complete: False if the model or one of its ancestors recorded no fingerprints.
    """

    train: frozenset[bytes] = frozenset()
    validation: frozenset[bytes] = frozenset()
    is_complete: bool = True

    def merge(self, other: "StoryFingerprints") -> "StoryFingerprints":
        """Returns the union with `other`."""
        return StoryFingerprints(
            self.train | other.train,
            self.validation | other.validation,
            self.is_complete and other.is_complete,
        )

    def to_bytes(self) -> bytes:
        """Returns the contents of an .npz file. Sorting removes the order of the corpus."""
        train, validation = (
            np.array(sorted(part), f"V{FINGERPRINT_BYTES}") for part in (self.train, self.validation)
        )
        buffer = io.BytesIO()
        np.savez(buffer, train=train, validation=validation, is_complete=self.is_complete)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Returns the fingerprints whose `to_bytes` gave `content`."""
        with np.load(io.BytesIO(content)) as arrays:
            train, validation = (frozenset(arrays[name].tolist()) for name in ("train", "validation"))
            return cls(train, validation, bool(arrays["is_complete"]))

    def write_file(self, directory: Path) -> None:
        """Writes the fingerprint file of the run or export `directory`, unless nothing is recorded."""
        if self.train:
            with write_atomically(directory / FINGERPRINTS_FILENAME) as temporary_path:
                temporary_path.write_bytes(self.to_bytes())

    @classmethod
    def read_file(cls, directory: Path) -> Self:
        """Reads the fingerprints of a run or export `directory`: empty and incomplete if it has none."""
        path = directory / FINGERPRINTS_FILENAME
        if not path.exists():
            return cls(is_complete=False)
        try:
            return cls.from_bytes(path.read_bytes())
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
            raise StorygenError(f"{path} is damaged; restore it or delete it") from None
