"""Log messages and progress bars, written to stderr by the primary process.

Messages go through `logging.getLogger("storygen_jax")`: raise its level to silence them, or replace its
handlers to redirect them.
"""

import logging
import sys
from typing import Any

from tqdm import tqdm

from storygen_jax.runtime.distributed import is_primary_process


class _TqdmHandler(logging.Handler):
    """Writes records to the current `sys.stderr` of the primary process, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_primary_process():
            tqdm.write(self.format(record), file=sys.stderr)


def _configure_logger() -> logging.Logger:
    logger = logging.getLogger("storygen_jax")
    # This module is imported lazily, so the user may already have set a level or a handler.
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_TqdmHandler())
    logger.propagate = False
    return logger


_logger = _configure_logger()


def log_info(message: str) -> None:
    """Logs `message` at level INFO, attributed to the caller."""
    _logger.info(message, stacklevel=2)


def make_progress_bar(label: str, total: int, **options: Any) -> tqdm:
    """Returns a progress bar that only the primary process displays.

    Args:
        label: Text before the bar.
        total: Expected number of updates.
        **options: Passed to `tqdm`.
    """
    # A log file keeps every refresh, so refresh rarely unless stderr is a terminal.
    refresh_interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        mininterval=refresh_interval,
        maxinterval=60,
        disable=not is_primary_process(),
        **options,
    )
