"""Times one implementation in its own process.

Usage: python -m benchmarks.throughput MODULE:FACTORY WORKLOAD_PATH REPEAT_COUNT

A factory takes the workload and returns a runner: a function that processes the whole workload once and
returns the number of units processed.
"""

import json
import pkgutil
import re
import statistics
import sys
import time
from pathlib import Path


def main(factory_name: str, workload_path: str, repeat_count: str) -> None:
    """Prints the median throughput, the compile time and the peak resident memory as JSON."""
    workload = json.loads(Path(workload_path).read_text(encoding="utf-8"))
    run_workload = pkgutil.resolve_name(factory_name)(workload)
    durations = []
    for _ in range(1 + int(repeat_count)):
        start_time = time.perf_counter()
        unit_count = run_workload()
        durations.append(time.perf_counter() - start_time)
    median_seconds = statistics.median(durations[1:])
    compile_seconds = max(durations[0] - median_seconds, 0)
    # getrusage would include the parent's peak memory.
    peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(json.dumps({"rate": unit_count / median_seconds, "compile": compile_seconds, "peak": peak_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
