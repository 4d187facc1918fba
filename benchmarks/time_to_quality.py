"""Measures the training time for `best_story` to reach the best validation perplexity of `direct`.

All configs use the same vocabulary and validation stories.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import storygen_jax as sg
from benchmarks.cli_latency import ResultRow
from storygen_jax.api.inputs import resolve_settings
from storygen_jax.recipes.registry import get_recipe_spec

HEADER = ("config", "best perplexity", "after, s", "as good as `direct` after, s", "share of its time")
VALIDATION_STORY_COUNT = 512


def measure_time_to_quality(
    data: list[str], directory: Path, size: str, train_fraction: float
) -> Iterator[ResultRow]:
    """Trains each config, and yields its best perplexity and its time to match `direct`.

    Args:
        data: Story files.
        directory: Parent of the run directories.
        size: Config size: "tiny", "small" or "paper".
        train_fraction: Fraction of the training stories to use.
    """
    direct_settings = resolve_settings(f"direct:{size}", None)
    vocabulary_keys = ("vocabulary", "vocabulary_size", "split_contractions")
    shared_overrides = {f"data.{key}": getattr(direct_settings.data, key) for key in vocabulary_keys}
    shared_overrides |= {
        "data.train_share": train_fraction,
        "train.validation_stories": VALIDATION_STORY_COUNT,
    }
    variants: dict[str, tuple[str, dict[str, Any]]] = {
        "`direct`": ("direct", {}),
        # First stage only. The joint loss of outline and story is an upper bound on the story's loss.
        "`best_story`": ("best_story", {"joint.length_factor": 0.0}),
        "`best_story` without outlines": ("best_story", {"recipe": "single"}),
    }
    story_token_count = _count_validation_tokens(f"direct:{size}", data, shared_overrides)
    target_perplexity = 0.0
    baseline_seconds = 0.0
    for index, (label, (name, variant_overrides)) in enumerate(variants.items()):
        config = f"{name}:{size}"
        overrides = shared_overrides | variant_overrides
        exponent = _count_validation_tokens(config, data, overrides) / story_token_count
        validations = _stream_validation_perplexities(config, data, overrides, directory / f"run{index}")
        curve = [(perplexity**exponent, seconds) for perplexity, seconds in validations]
        best_perplexity, best_seconds = min(curve)
        if index == 0:
            target_perplexity = best_perplexity
            baseline_seconds = best_seconds
        seconds_to_target = next(
            (seconds for perplexity, seconds in curve if perplexity <= target_perplexity), None
        )
        target_cells = (
            (f"{seconds_to_target:,.0f}", f"{seconds_to_target / baseline_seconds:.2f}")
            if seconds_to_target
            else ("never", "")
        )
        yield label, f"{best_perplexity:.1f}", f"{best_seconds:,.0f}", *target_cells


def _count_validation_tokens(config: str, data: list[str], overrides: dict[str, Any]) -> int:
    """Returns the number of tokens that the validation perplexity of `config` is averaged over."""
    validation = sg.prepare(config, data, overrides=overrides).validation
    settings = resolve_settings(config, overrides)
    columns = {role.target for role in get_recipe_spec(settings).get_role_specs(settings).values()}
    return sum(int(validation[name].lengths[:VALIDATION_STORY_COUNT].sum()) for name in columns)


def _stream_validation_perplexities(
    config: str, data: list[str], overrides: dict[str, Any], run_directory: Path
) -> Iterator[tuple[float, float]]:
    """Runs `storygen train`, and yields each validation perplexity with the elapsed seconds."""
    command = [
        sys.executable,
        "-m",
        "storygen_jax",
        "train",
        f"--config={config}",
        f"--workdir={run_directory}",
        "--config.train.log_samples=0",
        "--config.train.validate_at_start=false",
    ]
    command += [f"--config.{name}={value}" for name, value in overrides.items()]
    command += [f"--data={path}" for path in data]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr or ():
            print(line, end="", file=sys.stderr)
            if match := re.search(r"validation: .*perplexity\w* ([\d.]+)", line):
                yield float(match[1]), time.perf_counter() - start_time
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
