"""Exports a model with only the parameters and metadata that inference requires."""

import dataclasses
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from storygen_jax.api.model_card import write_model_card
from storygen_jax.common_types import PathLike
from storygen_jax.config.loading import DECODE_SECTIONS, override_settings
from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.errors import require
from storygen_jax.inference.weights import load_inference_params
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.pretrained.export import (
    format_usage,
    validate_export_format,
    write_peft_adapter,
    write_transformers_model,
)
from storygen_jax.pretrained.hub import resolve_model_directory
from storygen_jax.recipes.registry import make_roles
from storygen_jax.roles import SHARED
from storygen_jax.runs.checkpoints import CheckpointStore, validate_checkpoint_path
from storygen_jax.runs.quantization import quantize_params
from storygen_jax.runs.run import CODEC_FILENAME, Run
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import parse_path, require_nonexistent, write_atomically
from storygen_jax.text.redaction import redact_names


def export(
    model: PathLike,
    output: PathLike,
    *,
    checkpoint: Literal["best", "latest"] | None = None,
    precision: Literal["float32", "float16", "int8"] = "float32",
    keep_names: bool = False,
    overrides: Mapping[str, Any] | None = None,
    format: Literal["storygen", "transformers", "peft"] = "storygen",
    base: PathLike | None = None,
) -> Path:
    """Writes a self-contained model directory, with a model card.

    Args:
        model: Run or export directory.
        output: Directory to create; it must not exist.
        checkpoint: Parameters to export. Defaults to "best", or to "latest" if the best parameters of a
            fine-tuning run are still those that it started from.
        precision: Storage dtype of the parameters.
        keep_names: Whether to keep the names of the training corpus that decoding does not need.
        overrides: New default values of `plan.*`, `decode.*` and `ending.*` settings.
        format: The library that loads the export. "transformers" and "peft" need a pretrained base model.
        base: Directory of the pretrained model, for a LoRA run in one of those two formats.

    Returns:
        The output directory.
    """
    run = Run.open(resolve_model_directory(model))
    output_directory = parse_path(output)
    require_nonexistent(output_directory)
    validate_checkpoint_path(output_directory)
    require(
        precision in ("float32", "float16", "int8"),
        f"precision must be float32, float16 or int8, got {precision!r}",
    )
    require(
        format in ("storygen", "transformers", "peft"),
        f"format must be storygen, transformers or peft, got {format!r}",
    )
    if format != "storygen":
        require(not (overrides or keep_names), f"format {format} takes no overrides and no keep_names")
        validate_export_format(run, format, precision)
        _export_to_hugging_face_format(
            run, output_directory, format, checkpoint or _select_default_checkpoint(run), precision, base
        )
        return output_directory
    require(not base, "base applies only to formats transformers and peft")
    for key in overrides or {}:
        require(
            key.startswith(DECODE_SECTIONS),
            f"export can override only plan.*, decode.* and ending.*, got {key}",
        )
    settings = override_settings(run.settings, overrides or {})
    checkpoint_name = checkpoint or _select_default_checkpoint(run)
    params = load_inference_params(run, checkpoint_name)
    codec = run.codec if keep_names else redact_names(run.codec)
    with write_atomically(output_directory) as temporary_directory:
        dataclasses.replace(
            run,
            path=temporary_directory,
            settings=settings,
            codec=codec,
            metadata=dataclasses.replace(run.metadata, exported=True),
        ).write_manifest()
        StoryFingerprints.read_file(run.path).write_file(temporary_directory)
        write_model_card(
            temporary_directory, dataclasses.replace(run, settings=settings), checkpoint_name, precision
        )
        with closing(CheckpointStore(temporary_directory)) as checkpoints:
            checkpoints.save_checkpoint(0, {}, best=quantize_params(params, precision))
    name_count = sum(not spelling.islower() for spelling in codec.casing.name_spellings)
    log_info(
        f"{CODEC_FILENAME} lists words of the training corpus, including {name_count:,} capitalized "
        f"spellings and {len(codec.casing.contexts):,} word pairs; review it before you publish"
    )
    return output_directory


def _export_to_hugging_face_format(
    run: Run,
    output_directory: Path,
    export_format: str,
    checkpoint: str,
    precision: str,
    base_directory: PathLike | None,
) -> None:
    params = load_inference_params(run, checkpoint)[SHARED]
    base = BaseModel.from_run(run, base_directory)
    role_columns = {name: role.columns for name, role in make_roles(run.settings, run.codec).items()}
    usage = format_usage(run, export_format, role_columns)
    with write_atomically(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        if base and export_format == "peft":
            write_peft_adapter(temporary_directory, run, params, base, precision)
        else:
            write_transformers_model(temporary_directory, run, params, base, precision)
        write_model_card(
            temporary_directory, run, checkpoint, precision, library_name=export_format, usage=usage
        )


def _select_default_checkpoint(run: Run) -> str:
    if not run.is_unimproved(run.load_checkpoint("best")[0]):
        return "best"
    log_info(f"exporting the latest weights of {run.path}: no validation improved on its --init-from model")
    return "latest"
