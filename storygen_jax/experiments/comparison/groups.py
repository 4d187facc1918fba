"""Opens the runs of a comparison, and groups those that differ only in their seed."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from storygen_jax.common_types import PathLike
from storygen_jax.config.loading import flatten_mapping
from storygen_jax.config.schema import Task
from storygen_jax.errors import require
from storygen_jax.pretrained.hub import HUB_PREFIX, PACKAGED_MODELS, resolve_model_directory
from storygen_jax.runs.run import Run
from storygen_jax.storage import is_remote_path

HASH_PREFIX_LENGTH = 8
_IGNORED_KEYS = ("seed", "train.log_every", "train.log_samples", "train.validate_at_start")


@dataclass
class RunGroup:
    """The `runs` of one table row, with their shared `settings` by dotted key and the row's `name`."""

    name: str
    settings: dict[str, Any]
    runs: list[Run]

    @property
    def seeds(self) -> list[int]:
        """The training seed of each run."""
        return [run.settings.seed for run in self.runs]


def open_run_groups(paths: Sequence[PathLike], task: Task | None) -> list[RunGroup]:
    """Opens and groups runs.

    Args:
        paths: Models that `load` accepts, or directories of runs.
        task: Selects one model of a packaged pair.

    Returns:
        The groups in the order of their first runs. A repeated seed starts a new group, because it is not an
        independent sample.
    """
    require(paths, "runs must have at least one run")
    groups: list[RunGroup] = []
    for name, run_directory in _name_run_directories(paths, task or "story"):
        run = Run.open(run_directory)
        settings = _collect_settings(run)
        for group in groups:
            if group.settings == settings and run.settings.seed not in group.seeds:
                group.runs.append(run)
                break
        else:
            groups.append(RunGroup(name, settings, [run]))
    for group in groups:
        if len(group.runs) > 1:
            seeds = ",".join(map(str, group.seeds))
            group.name = re.sub(r"\bseed=\d+", f"seed={{{seeds}}}", group.name)
    return groups


def list_differing_keys(groups: Sequence[RunGroup]) -> list[str]:
    """Returns the keys whose values differ among `groups`, ignoring groups whose model kind lacks the key."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [
        key for key in keys if len({group.settings[key] for group in groups if key in group.settings}) > 1
    ]


def _name_run_directories(paths: Sequence[PathLike], task: Task) -> list[tuple[str, Path]]:
    """Returns each distinct run directory, with its model name or its path below the common parent."""
    directories: dict[str, Path] = {}
    model_names = {}
    for path in paths:
        for directory in _list_run_directories(resolve_model_directory(path, task)):
            # Without the scheme and the root, bucket paths and local paths can share a prefix.
            location = str(directory if is_remote_path(directory) else directory.resolve())
            location = location.rpartition("://")[2].lstrip("/")
            directories.setdefault(location, directory)
            if path in PACKAGED_MODELS or str(path).startswith(HUB_PREFIX):
                model_names[location] = str(path)
    parents = [location.rpartition("/")[0] for location in directories if location not in model_names]
    common_prefix = os.path.commonpath(parents or [""]) + "/"
    return [
        (model_names.get(location, location.removeprefix(common_prefix)), directory)
        for location, directory in directories.items()
    ]


def _list_run_directories(directory: Path) -> list[Path]:
    """Returns the runs in `directory`, or `directory` itself if it is a run or contains none."""
    if Run.exists_at(directory) or not directory.is_dir():
        return [directory]
    return sorted(filter(Run.exists_at, directory.iterdir())) or [directory]


def _collect_settings(run: Run) -> dict[str, Any]:
    """Returns the settings of `run` and the hashes of its inputs, by dotted key."""
    metadata = run.metadata
    hashes = {
        "stories_sha256": metadata.hash,
        "parent_stories_sha256": metadata.fine_tuned_from,
        "base_sha256": metadata.base.sha256 if metadata.base else None,
        "triples_sha256": metadata.graph,
        "compressions_sha256": metadata.compressions,
        "judge_sha256": metadata.judged_against,
    }
    settings = flatten_mapping(dataclasses.asdict(run.settings))
    return {key: value for key, value in settings.items() if key not in _IGNORED_KEYS} | {
        key: (digest or "none")[:HASH_PREFIX_LENGTH] for key, digest in hashes.items()
    }
