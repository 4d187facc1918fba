"""Measures the time and peak memory of loading a base model onto the devices, on Linux.

python -m benchmarks.base_loading openai-community/gpt2
"""

import argparse
import resource
import time

import jax

from storygen_jax.api.inputs import resolve_settings
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.runtime.sharding import make_mesh


def get_peak_memory_bytes() -> int:
    """Returns the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Hub repository ID or directory")
    settings = resolve_settings("pretrained_direct", {"model.pretrained": parser.parse_args().model})
    mesh = make_mesh(settings.mesh)
    start_time = time.perf_counter()
    base = BaseModel.from_settings(settings)
    assert base is not None
    codec = base.make_codec(settings)
    initial_bytes = get_peak_memory_bytes()
    params = jax.block_until_ready(base.load_params(codec, mesh=mesh))
    weight_bytes = sum(array.nbytes for array in jax.tree.leaves(params))
    ratio = (get_peak_memory_bytes() - initial_bytes) / weight_bytes
    seconds = time.perf_counter() - start_time
    print(f"{seconds:.1f} s; weights {weight_bytes / 1e6:,.0f} MB; peak memory {ratio:.2f} times the weights")


if __name__ == "__main__":
    main()
