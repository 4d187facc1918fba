"""Locates and downloads models: pretrained ones in Hugging Face format, and storygen-jax exports."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers the bfloat16 NumPy dtype, which safetensors needs)
import numpy as np

from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Task
from storygen_jax.data.fingerprints import FINGERPRINTS_FILENAME
from storygen_jax.errors import StorygenError, require
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import parse_path, read_json_file

CONFIG_FILENAME = "config.json"
TOKENIZER_FILENAME = "tokenizer.json"
TOKENIZER_CONFIG_FILENAME = "tokenizer_config.json"
WEIGHTS_FILENAME = "model.safetensors"
INDEX_FILENAME = "model.safetensors.index.json"

BUNDLED = "bundled"
LARGE = "large"
PACKAGED_MODELS = (BUNDLED, LARGE)
"""Package directories with one model per task. "large" holds LoRA adapters for a downloaded base model."""

HUB_PREFIX = "hf:"


@dataclass(frozen=True)
class PretrainedModel:
    """A model in Hugging Face format: config.json, a vocabulary file and safetensors weights.

    Attributes:
        label: Hub repository ID, or the directory's base name, since runs store no paths.
        directory: Local directory that contains the files.
        config: Contents of config.json.
        revision: Commit hash on the Hub; empty for a local directory.
    """

    label: str
    directory: Path
    config: Mapping[str, Any]
    revision: str = ""

    @classmethod
    def open(
        cls,
        name: str,
        revision: str,
        validate_config: Callable[[Mapping[str, Any]], object],
        vocabulary_filenames: Sequence[str] = (TOKENIZER_FILENAME,),
    ) -> "PretrainedModel":
        """Opens and validates a model, downloading it only if it is neither local nor cached.

        Args:
            name: Local directory, Hub repository ID, or "ID@revision".
            revision: Branch, tag or commit to use if `name` has none; empty for "main".
            validate_config: Raises `StorygenError` if the model's config.json is unsupported.
            vocabulary_filenames: Files of which the model must have at least one.
        """

        def read_config(directory: Path) -> dict[str, Any]:
            require((directory / CONFIG_FILENAME).is_file(), f"{name} has no {CONFIG_FILENAME}")
            config = read_json_file(directory / CONFIG_FILENAME)
            require(isinstance(config, dict), f"the {CONFIG_FILENAME} of {name} is not a JSON object")
            require(
                not config.get("quantization_config"),
                f"{name} is quantized (its config has quantization_config); use the unquantized model",
            )
            validate_config(config)
            return config

        def has_vocabulary(directory: Path) -> bool:
            return any((directory / filename).is_file() for filename in vocabulary_filenames)

        def validate_metadata(directory: Path) -> dict[str, Any]:
            config = read_config(directory)
            require(has_vocabulary(directory), f"{name} has no {' or '.join(vocabulary_filenames)}")
            return config

        def open_directory(directory: Path, label: str, commit: str = "") -> "PretrainedModel":
            config = validate_metadata(directory)
            missing = ", ".join(_list_missing_weight_files(directory))
            require(not missing, f"{name} has no {missing}; only safetensors weights are supported")
            return cls(label, directory, config, commit)

        if Path(name).is_dir():
            return open_directory(Path(name), Path(name).resolve().name)
        repository, _, named_revision = name.partition("@")
        revision = named_revision or revision
        directory = None
        with suppress(StorygenError):
            directory = _download_snapshot(repository, [CONFIG_FILENAME], revision, offline=True)
        if not directory or not has_vocabulary(directory) or _list_missing_weight_files(directory):
            # The small files come first, so that an unusable model is rejected before its weights download.
            filenames = [CONFIG_FILENAME, INDEX_FILENAME, TOKENIZER_CONFIG_FILENAME, *vocabulary_filenames]
            directory = _download_snapshot(repository, filenames, revision)
            validate_metadata(directory)
            log_info(f"downloading {name} from the Hugging Face Hub; later runs use the cached copy")
            _download_snapshot(repository, _list_weight_files(directory), directory.name)
        # The Hub cache names each snapshot after its commit.
        return open_directory(directory, repository, directory.name)

    def read_text(self, filename: str) -> str:
        """Returns the contents of `filename` in the model's directory."""
        return (self.directory / filename).read_text(encoding="utf-8")

    def read_tensor(self, name: str) -> np.ndarray:
        """Returns the tensor `name` in its stored dtype. No other tensor is read."""
        key = _normalize_tensor_name(name)
        require(key in self._tensor_locations, f"the pretrained model has no weights named {name}")
        path, stored_name = self._tensor_locations[key]
        # Reopened for each tensor, because mapped pages count as resident memory until the file is closed.
        with _open_safetensors(path) as file:
            dtype = file.get_slice(stored_name).get_dtype()
            require(
                dtype in ("F64", "F32", "F16", "BF16"),
                f"{self.label} is quantized ({stored_name} has dtype {dtype}); use the unquantized model",
            )
            return file.get_tensor(stored_name)

    @functools.cached_property
    def _tensor_locations(self) -> dict[str, tuple[Path, str]]:
        """The file and the stored name of each tensor, by normalized name."""
        locations: dict[str, tuple[Path, str]] = {}
        for filename in _list_weight_files(self.directory):
            path = self.directory / filename
            with _open_safetensors(path) as file:
                names = file.keys()
            locations |= {_normalize_tensor_name(name): (path, name) for name in names}
        return locations

    def hash_weights(self) -> str:
        """Returns the SHA-256 of the concatenated weight files; for one file it equals `sha256sum`'s."""
        digest = hashlib.sha256()
        for filename in _list_weight_files(self.directory):
            with (self.directory / filename).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()


def download_export(name: str) -> Path:
    """Downloads only the export files of a Hub repository, and returns their directory.

    Args:
        name: "owner/name" or "owner/name@revision".
    """
    repository, _, revision = name.partition("@")
    require(repository.count("/") == 1, f"hf:{name} must look like hf:owner/name")
    patterns = ["run.json", "vocabulary.json", FINGERPRINTS_FILENAME, "checkpoints/*"]
    return _download_snapshot(repository, patterns, revision)


def _list_weight_files(directory: Path) -> list[str]:
    index_path = directory / INDEX_FILENAME
    if not index_path.exists():
        return [WEIGHTS_FILENAME]
    index = read_json_file(index_path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(weight_map, dict) and weight_map):
        raise StorygenError(f"{index_path} has no weight_map")
    return sorted(set(map(str, weight_map.values())))


def _list_missing_weight_files(directory: Path) -> list[str]:
    return [filename for filename in _list_weight_files(directory) if not (directory / filename).is_file()]


def _normalize_tensor_name(name: str) -> str:
    """Removes the prefix that a task head adds, and replaces TensorFlow's names for LayerNorm weights."""
    name = re.sub(r"^(model|transformer|bert)\.", "", name)
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")


def _open_safetensors(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise StorygenError(f"{path} is damaged: {error}") from None


def _download_snapshot(repository: str, patterns: list[str], revision: str, offline: bool = False) -> Path:
    """Returns the cache directory of the files matching `patterns`; downloads them unless `offline`."""
    import huggingface_hub as hub

    try:
        directory = hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, local_files_only=offline
        )
    except Exception as error:  # Each version of the client passes on the errors of another HTTP library.
        raise StorygenError(
            f"{repository} is not a directory, and could not be downloaded from the Hugging Face Hub: "
            + _describe_hub_error(error, repository, revision)
        ) from None
    return Path(str(directory))


def _describe_hub_error(error: BaseException, repository: str, revision: str) -> str:
    """Returns one line with the cause of a failed download, and its remedy if there is one."""
    from huggingface_hub import errors

    # The client reports many failures as a cache miss.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    login_advice = "run `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"it is gated; request access at https://huggingface.co/{repository}, then {login_advice}"
        case errors.RepositoryNotFoundError():
            return f"there is no public repository of that name; if it is private, {login_advice}"
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision or 'main'}"
        case errors.OfflineModeIsEnabled() | errors.LocalEntryNotFoundError():
            return "it is not cached, and HF_HUB_OFFLINE is set"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def resolve_model_directory(name: PathLike, task: Task | None = None) -> Path:
    """Returns the directory of a trained model, downloading it if `name` starts with "hf:".

    Args:
        name: "bundled", "large", "hf:owner/name" or a path.
        task: Selects among the packaged models, for which it is required.
    """
    if name in PACKAGED_MODELS:
        require(task, f"{name} is a pair of packaged models, not a run directory; use ./{name} for a path")
        return Path(__file__).parent.parent / str(name) / str(task)
    if isinstance(name, str) and name.startswith(HUB_PREFIX):
        return download_export(name.removeprefix(HUB_PREFIX))
    return parse_path(name)
