"""Mutual exclusion between trainers: `flock` where it exists, and a lease elsewhere, as in a bucket."""

import errno
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from storygen_jax.errors import require
from storygen_jax.runtime.distributed import all_reduce_max, is_primary_process, sync_processes
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import is_remote_path

LOCK_FILENAME = ".lock"
LEASE_DIRECTORY_NAME = ".leases"
HEARTBEAT_INTERVAL_SECONDS = 3.0
LEASE_TIMEOUT_SECONDS = 30.0
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[Callable[[], None]]:
    """Creates `run_directory` and holds an exclusive lock on it. Every process must call it.

    Yields:
        A function that raises `StorygenError` if the lock was lost. Every process must call it together.

    Raises:
        StorygenError: If a live process holds the lock.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    sync_processes()  # Connect now: the first collective could time out during the wait for a lease.
    with ExitStack() as stack:
        lease = None
        is_acquired = _acquire_flock(run_directory, stack) if is_primary_process() else True
        if is_acquired is None:
            lease = _Lease(run_directory / LEASE_DIRECTORY_NAME)
            stack.callback(lease.release_lease)
            is_acquired = lease.acquire_lease()
        require(not all_reduce_max(not is_acquired), f"another process is training in {run_directory}")

        def verify_lock() -> None:
            require(
                not all_reduce_max(lease is not None and lease.is_revoked()),
                f"another process took over {run_directory} while this one was unresponsive",
            )

        yield verify_lock


def _acquire_flock(run_directory: Path, stack: ExitStack) -> bool | None:
    """Returns whether `stack` now holds the lock, or None if the file system has no `flock`."""
    if is_remote_path(run_directory):
        return None
    try:
        # The fallback's lock file would outlive a killed process and block every other host.
        stack.enter_context(
            filelock.FileLock(run_directory / LOCK_FILENAME, timeout=0, fallback_to_soft=False)
        )
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        return None
    return True


class _Lease:
    """A lock that needs neither atomic file creation nor synchronized clocks. filelock's are local only.

    Each contender keeps rewriting its own heartbeat file in `directory`. It lists the other files after its
    first write, so at least one of any two contenders sees the other.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / f"{uuid.uuid4().hex}.heartbeat"
        self._counter = itertools.count()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def acquire_lease(self) -> bool:
        """Returns False once another heartbeat changes, or True once all others are released or expired."""
        self._directory.mkdir(exist_ok=True)
        self._write_heartbeat()
        self._thread.start()
        paths = [path for path in self._directory.iterdir() if path.suffix == ".heartbeat"]
        initial_heartbeats = _read_heartbeats([path for path in paths if path.name != self._path.name])
        if initial_heartbeats:
            log_info(f"waiting up to {LEASE_TIMEOUT_SECONDS:g} s for the lock in {self._directory} to expire")
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        while heartbeats := _read_heartbeats(list(initial_heartbeats)):
            if not heartbeats.items() <= initial_heartbeats.items():
                return False
            if time.monotonic() > deadline:
                for path in heartbeats:
                    # A separate file, because a suspended holder may recreate its heartbeat file.
                    path.with_suffix(".revoked").touch()
                    path.unlink(missing_ok=True)
                break
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 3)
        return True

    def is_revoked(self) -> bool:
        """Returns whether another process has found this lease expired."""
        return self._path.with_suffix(".revoked").exists()

    def release_lease(self) -> None:
        """Stops the heartbeat and deletes its file."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()
        with suppress(Exception):  # A file that remains expires.
            self._path.unlink()

    def _send_heartbeats(self) -> None:
        while not self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(Exception):  # The next interval retries, and `is_revoked` detects a takeover.
                self._write_heartbeat()

    def _write_heartbeat(self) -> None:
        # The width is fixed, because gcsfs caches file sizes.
        self._path.write_text(f"{next(self._counter):012}\n")


def _read_heartbeats(paths: list[Path]) -> dict[Path, bytes]:
    """Returns the contents of those `paths` that still exist."""
    heartbeats = {}
    for path in paths:
        with suppress(FileNotFoundError):
            heartbeats[path] = path.read_bytes()
    return heartbeats
