"""The model card of an export: its data, base model, training command and scores. It has no path."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

from ml_collections import ConfigDict

from storygen_jax.common_types import PathLike
from storygen_jax.data.prepare import DataFiles
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.data.tasks import TASKS
from storygen_jax.jobs.job import TrainingResources
from storygen_jax.pretrained.hub import HUB_PREFIX
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.evaluations import SUMMARY_METRICS, format_metric, list_evaluations
from storygen_jax.runs.run import MANIFEST_FILENAME, Run
from storygen_jax.storage import is_remote_path, write_text
from storygen_jax.text.markup import escape_markdown, format_markdown_table, to_printable_line

MODEL_CARD_FILENAME = "README.md"


def build_training_command(
    config: PathLike | ConfigDict,
    overrides: Mapping[str, Any],
    files: DataFiles,
    resources: TrainingResources,
) -> tuple[str, ...]:
    """Returns the command line of a call to `train`, with base names in place of paths.

    Args:
        config: Packaged config name, config file or `ConfigDict`.
        overrides: Setting values by dotted key.
        files: The story files.
        resources: The other models and files.
    """
    config_name = MANIFEST_FILENAME if isinstance(config, ConfigDict) else PurePath(config).name
    command = ["storygen", "train", f"--config={config_name}"]
    for key, value in overrides.items():
        command.append(f"--config.{key}={_get_base_name(value) if _is_path(str(value)) else value}")
    paths_by_flag = {"data": files.data, "validation": files.validation, "test": files.test}
    paths_by_flag |= {name.replace("_", "-"): [path] for name, path in vars(resources).items() if path}
    for flag, paths in paths_by_flag.items():
        if paths and list(paths) != [SAMPLE_STORIES]:
            command += [f"--{flag}", *map(_get_base_name, paths)]
    command += [f"--encoding={files.encoding}"] if files.encoding else []
    command += [f"--column={field}={name}" for field, name in files.columns.items()]
    return (*command, "--workdir", "RUN")


def write_model_card(
    directory: Path,
    run: Run,
    checkpoint: str,
    precision: str = "float32",
    *,
    library_name: str = "storygen-jax",
    usage: str | None = None,
) -> None:
    """Writes the README.md of an export, with the front matter that the Hugging Face Hub reads.

    Args:
        directory: Directory of the export.
        run: The run that is exported, at its own path, with the export's settings.
        checkpoint: The exported parameters: "best" or "latest".
        precision: Storage dtype of the exported parameters.
        library_name: The library that loads the export.
        usage: Markdown of the Usage section. Defaults to a `storygen` command.
    """
    settings = run.settings
    is_generator = bool(get_recipe_spec(settings).pipelines)
    base_name = getattr(settings.model, "pretrained", "")
    front_matter = {
        "library_name": library_name,
        "pipeline_tag": "text-generation" if is_generator else "text-classification",
        "tags": ["story-generation", "storygen-jax"],
        # A name without an owner came from a local directory, and the Hub rejects it.
        **({"base_model": base_name} if "/" in base_name else {}),
    }
    task = TASKS[settings.task]
    example = f"{task.command} {task.source.upper()}" if is_generator else "judge --data CLOZE_FILE"
    blocks = [
        # A JSON value is valid YAML.
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front_matter.items()), "---"]),
        f"# {escape_markdown(directory.name)}",
        f"A {settings.model.kind} model of task `{settings.task}` and recipe `{settings.recipe}`: the "
        f"{checkpoint} checkpoint in {precision}, exported by storygen-jax {_get_package_version()}.",
        "## Usage",
        usage or _format_command(["storygen", *example.split(), "--model", "DIRECTORY"]),
        "## Training",
        format_markdown_table(["property", "value"], _list_training_properties(run, base_name)),
        _format_command(run.command)
        if run.command
        else f"The command was not recorded. `storygen train --config={MANIFEST_FILENAME}` has its settings.",
        "## Scores",
        *_format_scores(run, checkpoint, precision),
    ]
    write_text(directory / MODEL_CARD_FILENAME, "\n\n".join(blocks) + "\n")


def _list_training_properties(run: Run, base_name: str) -> list[tuple[str, str]]:
    data = run.metadata
    properties = {
        "training stories": f"{data.training_stories:,}",
        "split": data.split,
        "data SHA-256": data.hash,
        "data SHA-256 of the --init-from model": data.fine_tuned_from,
        "base model": base_name or "none",
        "base revision": base_name and (getattr(run.settings.model, "revision", "") or "not recorded"),
        "base weights SHA-256": data.base and data.base.sha256,
        "LoRA rank": getattr(run.settings.model, "adapter_rank", 0) if data.base else None,
        "seed": str(run.settings.seed),
    }
    return [(name, str(value)) for name, value in properties.items() if value]


def _format_scores(run: Run, checkpoint: str, precision: str) -> list[str]:
    """Returns the blocks of the Scores section, with one table row per set of evaluated stories."""
    rows: dict[str, list[str]] = {}
    for evaluation in list_evaluations(run, checkpoint):
        scores = evaluation.scores
        description = f"{scores['count']:,} ({scores['provenance']['split']})"
        if scores["training_story_count"]:
            description += f", including {scores['training_story_count']:,} training stories"
        values = [
            "" if scores[name] is None else format_metric(name, scores[name]) for name in SUMMARY_METRICS
        ]
        rows.setdefault(evaluation.stories_hash, [scores["task"], description, *values])
    if not rows:
        return ["These weights were not evaluated with these decoding settings before the export."]
    conversion = "" if precision == "float32" else f", before the conversion to {precision}"
    return [
        format_markdown_table(["task", "stories", *SUMMARY_METRICS], rows.values()),
        f"Measured by storygen-jax with the model's decoding settings{conversion}. Perplexity is per word.",
    ]


def _format_command(arguments: Sequence[str]) -> str:
    """Returns a code block. It has one line, so no argument can close its fence."""
    return f"```sh\n{shlex.join(map(to_printable_line, arguments))}\n```"


def _get_package_version() -> str:
    try:
        return metadata.version("storygen-jax")
    except metadata.PackageNotFoundError:
        return "(source checkout)"


def _is_path(text: str) -> bool:
    """Distinguishes a path from other setting values, such as a Hub repository ID."""
    return is_remote_path(text) or PurePath(text).is_absolute() or (os.sep in text and Path(text).exists())


def _get_base_name(path: PathLike) -> str:
    name = os.fspath(path)
    return name if name.startswith(HUB_PREFIX) else PurePath(os.path.normpath(name)).name
