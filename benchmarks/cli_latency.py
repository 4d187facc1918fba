"""Measures end-to-end command latency: each command in a new process, with a cold and then a warm cache."""

import csv
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from storygen_jax.api.inputs import resolve_data_files
from storygen_jax.config.schema import DataSettings

ResultRow = tuple[str, ...]
HEADER = ("command", "first time, s", "again, s", "peak, MB")
USAGE_ERROR_ARGUMENTS = ["write", "--no-such-flag"]


def measure_command_latencies(data: list[str], directory: Path, scale: float) -> Iterator[ResultRow]:
    """Yields each command's cold and warm latency and its peak memory.

    Args:
        data: Story files that the input files are sampled from.
        directory: Location of the input files and caches.
        scale: Multiplier for the input sizes, to check that time and memory scale linearly.
    """
    stories = resolve_data_files(data).load_splits("story", DataSettings()).train
    rng = random.Random(0)

    def sample_story_text() -> str:
        """Joins sentences of different stories, because duplicate stories would be dropped."""
        return " ".join(rng.choice(rng.choice(stories).sentences) for _ in range(5))

    def sample_title() -> str:
        return rng.choice(stories).title

    def write_sampled_lines(name: str, line_count: int, sample_line: Callable[[], str]) -> Path:
        path = directory / name
        path.write_text("\n".join(sample_line() for _ in range(line_count)), encoding="utf-8")
        return path

    story_count, output_count, title_count = (
        max(round(count * scale), 1) for count in (100_000, 10_000, 200)
    )
    corpus_path = directory / "corpus.csv"
    with corpus_path.open("w", newline="", encoding="utf-8") as file:
        records = ([sample_title(), sample_story_text()] for _ in range(story_count))
        csv.writer(file).writerows([["title", "story"], *records])
    evaluate_options = [
        f"--{name}={write_sampled_lines(name, output_count, sample_story_text)}"
        for name in ("outputs", "references", "baseline")
    ]
    titles_path = write_sampled_lines("titles", title_count, sample_title)
    prepare_arguments = ["prepare", f"--data={corpus_path}"]
    commands = {
        "`--help`": ["--help"],
        "a usage error": USAGE_ERROR_ARGUMENTS,
        "`write`": ["write", "Back to school"],
        "`end`": ["end", "Tom had a cat. One day it went missing. He searched the garden."],
        f"`write --input`, {title_count:,} titles": ["write", f"--input={titles_path}"],
        f"`prepare`, {story_count:,} stories": [*prepare_arguments, "--config=direct"],
        "the same with keyphrases": [*prepare_arguments, "--config=keyphrase_loss_itf"],
        f"`evaluate`, {output_count:,} stories with bootstrap": [
            "evaluate",
            "--no-meteor",
            *evaluate_options,
        ],
    }
    for index, (label, arguments) in enumerate(commands.items()):
        cache_directory = directory / f"cache{index}"
        cold_seconds, cold_peak_bytes = _measure_command(arguments, cache_directory)
        warm_seconds, warm_peak_bytes = _measure_command(arguments, cache_directory)
        peak_bytes = max(cold_peak_bytes, warm_peak_bytes)
        yield label, f"{cold_seconds:.2f}", f"{warm_seconds:.2f}", f"{peak_bytes / 1e6:,.0f}"


def _measure_command(arguments: list[str], cache_directory: Path) -> tuple[float, int]:
    """Returns a command's wall time in seconds and its peak resident memory in bytes."""
    expects_success = arguments != USAGE_ERROR_ARGUMENTS
    # A child inherits its parent's peak memory, so a small intermediate process starts the command.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        f"subprocess.run(sys.argv[1:], check={expects_success}, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, sys.executable, "-m", "storygen_jax", *arguments]
    environment = os.environ | {"STORYGEN_CACHE": str(cache_directory)}
    output = subprocess.check_output(command, env=environment, text=True)
    seconds, kilobytes = output.split()
    return float(seconds), int(kilobytes) * 1024
