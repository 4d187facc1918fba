"""Classifies and formats the errors of Orbax, TensorStore and the file systems under them."""

import json
import logging
import re
import sys
from pathlib import Path

from storygen_jax.errors import StorygenError


class ChecksumError(ValueError):
    """A checkpoint's contents differ from its recorded checksum."""


# Missing files, and metadata that does not parse or has the wrong structure.
_CORRUPTION_ERROR_TYPES = (
    ChecksumError,
    FileNotFoundError,
    json.JSONDecodeError,
    UnicodeDecodeError,
    AttributeError,
    LookupError,
    TypeError,
)
# TensorStore raises ValueError for every failure, and starts the message with a status code. It gives some
# system call failures the codes of invalid data, but adds os_error_code to them.
_CORRUPTION_MESSAGE = re.compile(
    r"NOT_FOUND|(DATA_LOSS|FAILED_PRECONDITION|OUT_OF_RANGE|.*Error decoding)"
    r"(?!.*os_error_code)"
)
_DUPLICATE_LOG_MESSAGE = re.compile(
    r"_SignalingThread\.run\(\) raised|exception was never retrieved\n.*(orbax|OCDBT)"
)


def is_corruption_error(error: Exception) -> bool:
    """Returns whether `error` shows that stored data is invalid. An unrecognized error may be transient."""
    cause = _get_root_cause(error)
    return isinstance(cause, _CORRUPTION_ERROR_TYPES) or bool(_CORRUPTION_MESSAGE.match(str(cause)))


def make_read_error(path: Path, error: Exception) -> StorygenError:
    """Returns the user-facing error for `error`, a possibly transient failure to read `path`."""
    return StorygenError(f"could not read {path} ({format_root_cause(error)}); nothing was changed, so retry")


def format_root_cause(error: Exception) -> str:
    """Returns the first line of the root cause's message, without TensorStore's debugging payloads."""
    cause = _get_root_cause(error)
    return re.split(r"\n| \[[\w ]+(?:\[\d+\])?='", str(cause))[0][-300:] or type(cause).__name__


def install_traceback_filters() -> None:
    """Drops the tracebacks that Orbax's and TensorStore's threads print for an error that is also raised.

    Orbax closes its event loop at the first failed array. Each pending operation then reports to
    `sys.unraisablehook`, at any later time, so the filters cannot be scoped to a call.
    """
    for logger_name in ("absl", "asyncio"):
        logging.getLogger(logger_name).addFilter(
            lambda record: not _DUPLICATE_LOG_MESSAGE.search(str(record.msg))
        )
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        traceback = unraisable.exc_traceback
        is_native_callback = traceback and traceback.tb_frame.f_code.co_name == "call_soon_threadsafe"
        if not (is_native_callback and unraisable.exc_type is RuntimeError):
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable


def _get_root_cause(error: Exception) -> Exception:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error
