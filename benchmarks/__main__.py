"""Runs storygen-jax and its peers sequentially on identical workloads, and prints Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks import cli_latency, roofline, time_to_quality
from benchmarks.cases import BENCHMARK_CASES, WorkloadOptions
from benchmarks.cli_latency import ResultRow

HEADER = ("work", "implementation", "a second", "speedup", "time / roofline", "compile, s", "host peak, MB")
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
"""The glibc malloc settings of `storygen train`. Every implementation gets them in the training cases."""


def main() -> None:
    """Runs the benchmarks selected on the command line."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    default_names = [*BENCHMARK_CASES, "commands"]
    parser.add_argument(
        "--data", nargs="*", default=[], metavar="FILE", help="titled stories (default: the samples)"
    )
    parser.add_argument(
        "--peers",
        metavar="PYTHON",
        help="interpreter with benchmarks/requirements.txt installed (default: run only storygen-jax)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*default_names, "quality"],
        default=default_names,
        help="default: all but quality",
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed passes after the warm-up pass")
    parser.add_argument(
        "--batches", type=int, default=8, help="training steps per pass; joint uses a quarter"
    )
    parser.add_argument("--titles", type=int, default=128, help="titles per pass of beam-many")
    parser.add_argument("--size", default="paper", choices=("tiny", "small", "paper"), help="config size")
    parser.add_argument(
        "--scale", type=float, default=1, help="size multiplier for the commands' input files"
    )
    parser.add_argument("--share", type=float, default=1, help="fraction of the training stories for quality")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if set(arguments.only) & set(BENCHMARK_CASES):
            _print_table(HEADER, _run_throughput_cases(arguments, directory))
        if "commands" in arguments.only:
            rows = cli_latency.measure_command_latencies(arguments.data, directory, arguments.scale)
            _print_table(cli_latency.HEADER, rows)
        if "quality" in arguments.only:
            rows = time_to_quality.measure_time_to_quality(
                arguments.data, directory, arguments.size, arguments.share
            )
            _print_table(time_to_quality.HEADER, rows)


def _run_throughput_cases(arguments: argparse.Namespace, directory: Path) -> Iterator[ResultRow]:
    """Yields a row per selected case and implementation, then a row with the device's peak rates."""
    options = WorkloadOptions(arguments.data, arguments.batches, arguments.titles, arguments.size)
    workload_path = directory / "workload.json"
    # Measured in a subprocess, so that this process never acquires an accelerator.
    script = "from benchmarks.roofline import measure_peak_rates; print(*measure_peak_rates())"
    peak_rates = roofline.Cost(*map(float, subprocess.check_output([sys.executable, "-c", script]).split()))
    for name, case in BENCHMARK_CASES.items():
        if name not in arguments.only:
            continue
        workload = case.build_workload(options)
        workload_path.write_text(json.dumps(workload), encoding="utf-8")
        roofline_seconds = max(
            cost / rate for cost, rate in zip(case.estimate_cost(workload), peak_rates, strict=True)
        )
        implementations = {"storygen-jax": (sys.executable, f"benchmarks.storygen:{case.storygen_factory}")}
        if arguments.peers and (workload["base"] or not name.startswith("large")):
            implementations |= {
                label: (arguments.peers, f"benchmarks.peers.{factory}")
                for label, factory in case.peer_factories.items()
            }
        cache_environment = {
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "TORCHINDUCTOR_CACHE_DIR": str(directory / name),
        }
        environment = os.environ | cache_environment | (MALLOC_ENVIRONMENT if "batches" in workload else {})
        storygen_rate = 0.0
        for label, (python, factory) in implementations.items():
            command = [
                python,
                "-m",
                "benchmarks.throughput",
                factory,
                str(workload_path),
                str(arguments.repeats),
            ]
            result = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
            rate = result["rate"]
            yield (
                name,
                label,
                f"{rate:,.{0 if rate > 100 else 2}f} {case.unit}",
                f"{storygen_rate / rate:.2f}x" if storygen_rate else "",
                f"{1 / rate / roofline_seconds:.1f}",
                f"{result['compile']:.0f}",
                f"{result['peak'] / 1e6:,.0f}",
            )
            storygen_rate = storygen_rate or rate
    peak_rates_text = f"{peak_rates.flops / 1e9:,.0f} GFLOP, {peak_rates.bytes_read / 1e9:,.0f} GB"
    yield ("floor", "this machine", peak_rates_text, "", "", "", "")


def _print_table(header: ResultRow, rows: Iterable[ResultRow]) -> None:
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
    print()


if __name__ == "__main__":
    main()
