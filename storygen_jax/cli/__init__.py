"""The `storygen` command: parses arguments, calls the API and prints the results."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from storygen_jax.cli.commands import COMMAND_HANDLERS
from storygen_jax.cli.parser import parse_arguments
from storygen_jax.errors import StorygenError, TrainingInterrupted

TRAINING_COMMANDS = ("train", "reproduce")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv` (default: `sys.argv[1:]`) and returns its exit status."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        _configure_process(arguments)
        COMMAND_HANDLERS[arguments.command](arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `| head` does. Redirect stdout so the flush at exit cannot fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (StorygenError, OSError) as error:
        print(f"storygen: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        is_resumable = arguments.command in TRAINING_COMMANDS
        hint = "; the same command resumes from the last checkpoint" if is_resumable else ""
        print(f"\nstorygen: {str(interrupt) or 'interrupted'}{hint}", file=sys.stderr)
        return 128 + (interrupt.signal if isinstance(interrupt, TrainingInterrupted) else signal.SIGINT)
    return 0


def _configure_process(arguments: Namespace) -> None:
    """Configures stdout, memory management and multi-host execution. Must run before JAX initializes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not support Unicode.
    if arguments.command in TRAINING_COMMANDS:
        from storygen_jax.runtime.backend import disable_malloc_trimming

        disable_malloc_trimming()
    else:
        gc.set_threshold(50_000)  # Importing JAX and tracing allocate many objects but little garbage.
    if arguments.distributed:
        from storygen_jax.runtime.distributed import is_primary_process, join_hosts

        # Collective libraries log to stdout. Reserve it for the results of the primary process.
        stdout_fd = os.dup(1)
        os.dup2(2, 1)
        join_hosts(arguments.coordinator, arguments.processes, arguments.process_id)
        sys.stdout = os.fdopen(stdout_fd if is_primary_process() else os.open(os.devnull, os.O_WRONLY), "w")
