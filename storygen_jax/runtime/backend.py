"""Process-wide configuration and backend capabilities."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from storygen_jax.errors import StorygenError
from storygen_jax.storage import get_cache_directory

# mallopt parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless the user has already configured its directory."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    cache_directory = get_cache_directory() / "compiled"
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    if os.access(cache_directory, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def disable_malloc_trimming() -> None:
    """Stops glibc from returning freed memory to the kernel, which causes page faults in every CPU step.

    The setting is process-wide, so only the CLI calls this, before any thread starts.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def get_compiler_options(quick: bool) -> dict[str, int]:
    """Returns XLA options for `jax.jit`.

    Args:
        quick: Whether to disable CPU code optimization. Compilation is then several times faster, which
            suits programs with little run time.
    """
    return {"xla_backend_optimization_level": 0} if quick and jax.default_backend() == "cpu" else {}


def set_matmul_precision(dtype: DTypeLike) -> AbstractContextManager[object]:
    """Returns a context in which matmuls use full precision if `dtype` is float32.

    By default, accelerators round float32 operands to TF32 or bfloat16.
    """
    needs_full_precision = dtype == jnp.float32 and jax.default_backend() != "cpu"
    return jax.default_matmul_precision("highest") if needs_full_precision else nullcontext()


@contextmanager
def translate_out_of_memory_error(advice: str) -> Iterator[None]:
    """Converts a device out-of-memory error into a `StorygenError` whose message ends with `advice`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise StorygenError(f"out of device memory: {advice}") from None
        raise


def get_activation_dtype(compute_dtype: DTypeLike) -> DTypeLike:
    """Returns the dtype of activations and KV caches: `compute_dtype`, except that a CPU keeps float32."""
    return jnp.float32 if jax.default_backend() == "cpu" else compute_dtype


def get_device_memory_bytes() -> int | None:
    """Returns the memory that this process can allocate on one device, if the device reports it."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def resolve_compute_dtype(precision: str, device: jax.Device) -> DTypeLike:
    """Returns the dtype of matrix products.

    Args:
        precision: "float32", "bfloat16" or "auto".
        device: Resolves "auto": bfloat16 on a TPU or an NVIDIA GPU from Ampere on (not a T4 or V100),
            otherwise float32.
    """
    if precision == "auto":
        major_version = str(getattr(device, "compute_capability", "0")).partition(".")[0]
        has_bfloat16 = device.platform == "tpu" or (major_version.isdigit() and int(major_version) >= 8)
        precision = "bfloat16" if has_bfloat16 else "float32"
    return jnp.bfloat16 if precision == "bfloat16" else jnp.float32
