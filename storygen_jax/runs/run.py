"""The run directory. An export is a run directory with only the best parameters.

run.json            format version, resolved config, metadata, training command
vocabulary.json     the codec
story_fingerprints.npz  hashes of the training stories; absent from early runs
checkpoints/STEP/   best/ and latest/ parameters, optimizer/ and progress/, saved as one atomic step
metrics.jsonl, tensorboard/
"""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from storygen_jax.common_types import Params
from storygen_jax.config.loading import to_settings
from storygen_jax.config.schema import Settings
from storygen_jax.errors import StorygenError, require
from storygen_jax.runs.checkpoints import read_params
from storygen_jax.runs.progress import Progress
from storygen_jax.runs.quantization import dequantize_params
from storygen_jax.storage import read_json_file, write_text
from storygen_jax.text.codec import Codec

FORMAT_VERSION = 1
MANIFEST_FILENAME = "run.json"
CODEC_FILENAME = "vocabulary.json"


@dataclass(frozen=True)
class BaseModelIdentity:
    """The `name` of the pretrained model under a LoRA run, and the `sha256` of its weights."""

    name: str
    sha256: str


@dataclass(frozen=True)
class RunMetadata:
    """What a run was trained from: the "data" object of run.json, whose keys are the field names.

    Attributes:
        hash: SHA-256 of the stories and their split.
        split: Description of how the split was made.
        training_stories: Size of the training split.
        fine_tuned_from: The `hash` of the model that was fine-tuned.
        graph: SHA-256 of IE+GA's knowledge graph.
        compressions: SHA-256 of SKELETON's sentence compressions.
        base: The pretrained model, if the parameters are LoRA adapters.
        reused: Names of the stages taken from another run.
        judged_against: SHA-256 of the judge and baseline that select the best checkpoint.
        exported: Whether the directory is an export.
    """

    hash: str
    split: str
    training_stories: int
    fine_tuned_from: str | None = None
    graph: str | None = None
    compressions: str | None = None
    base: BaseModelIdentity | None = None
    reused: list[str] | None = None
    judged_against: str | None = None
    exported: bool | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Returns the metadata whose `to_json` gave `data`."""
        metadata = cls(**data)
        return (
            dataclasses.replace(metadata, base=BaseModelIdentity(**data["base"]))
            if metadata.base
            else metadata
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that are set."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Run:
    """A run or export directory at `path`, with its `settings`, `codec` and `metadata`.

    `command` has the arguments of the last training command, without paths; it is empty if none was recorded.
    """

    path: Path
    settings: Settings
    codec: Codec
    metadata: RunMetadata
    command: tuple[str, ...] = ()

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads and validates the run or export at `path`, without its parameters."""
        if not (path / MANIFEST_FILENAME).is_file():
            reason = f"it has no {MANIFEST_FILENAME}" if path.exists() else "it does not exist"
            raise StorygenError(f"{path} is not a run directory or an export: {reason}")
        manifest = read_json_file(path / MANIFEST_FILENAME)
        try:
            version = manifest["format"]
            require(
                version <= FORMAT_VERSION, f"{path} has format {version}; upgrade storygen-jax to open it"
            )
            codec = Codec.from_json(read_json_file(path / CODEC_FILENAME))
            metadata = RunMetadata.from_json(manifest["data"])
            return cls(
                path, to_settings(manifest["config"]), codec, metadata, tuple(manifest.get("command", ()))
            )
        except StorygenError:
            raise
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError, zlib.error) as error:
            raise StorygenError(
                f"{path} has a damaged {MANIFEST_FILENAME} or {CODEC_FILENAME}: {error!r}"
            ) from None

    @staticmethod
    def exists_at(path: Path) -> bool:
        """Returns whether `path` holds a run. Other tools also write files named run.json."""
        manifest_path = path / MANIFEST_FILENAME
        manifest = read_json_file(manifest_path) if manifest_path.is_file() else None
        return isinstance(manifest, dict) and {"format", "config", "data"} <= manifest.keys()

    def write_manifest(self) -> None:
        """Writes run.json and vocabulary.json."""
        config = dataclasses.asdict(self.settings)
        manifest = {
            "format": FORMAT_VERSION,
            "config": config,
            "data": self.metadata.to_json(),
            "command": self.command,
        }
        write_text(self.path / MANIFEST_FILENAME, json.dumps(manifest, indent=2) + "\n")
        write_text(self.path / CODEC_FILENAME, json.dumps(self.codec.to_json()) + "\n")

    def load_checkpoint(self, name: str) -> tuple[dict[str, Any], Params]:
        """Returns the training progress and the "best" or "latest" parameters, as `name` says.

        The arrays are float32 and on the host, so they load whichever devices saved them.
        """
        progress, params = read_params(self.path, name)
        return progress, dequantize_params(params)

    def is_unimproved(self, progress: dict[str, Any]) -> bool:
        """Returns whether the best parameters, whose record is `progress`, are the `--init-from` model's."""
        return bool(self.metadata.fine_tuned_from) and Progress(**progress).is_unimproved

    def load_params(self, checkpoint: str = "best") -> Params:
        """Returns the "best" or "latest" parameters, as `checkpoint` says."""
        return self.load_checkpoint(checkpoint)[1]
