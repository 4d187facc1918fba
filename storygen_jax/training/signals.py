"""Defers SIGINT and SIGTERM so that training stops between steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from storygen_jax.errors import TrainingInterrupted

DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Records the first SIGINT or SIGTERM instead of interrupting the block.

    Yields:
        A list, initially empty, to which the first signal's number is appended.

    Raises:
        TrainingInterrupted: Immediately on a second signal, or on exit if a signal was recorded.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        if received_signals:
            raise TrainingInterrupted(signal_number, "stopped immediately")
        received_signals.append(signal_number)
        os.write(2, b"\nsaving after this step; a second signal stops immediately\n")

    # Only the main thread may install handlers. An ignored signal, as under nohup, stays ignored.
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        signal_number
        for signal_number in DEFERRED_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in handled_signals
    }
    try:
        yield received_signals
        if received_signals:
            raise TrainingInterrupted(received_signals[0], "stopped after the last step was saved")
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
