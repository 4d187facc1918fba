"""Parameter quantization for exports."""

import jax
import numpy as np

from storygen_jax.common_types import PyTree


def quantize_params(params: PyTree, precision: str) -> PyTree:
    """Returns `params` with its matrices stored at `precision`. Other arrays stay float32.

    Args:
        params: Pytree of host arrays.
        precision: A float dtype name, or "int8", which replaces each matrix with {"int8", "scale"}: one
            scale per row of an embedding table, or per output feature of a kernel.
    """

    def quantize_array(path: tuple[jax.tree_util.DictKey, ...], array: np.ndarray) -> PyTree:
        if array.ndim < 2 or precision != "int8":
            return array.astype(precision if array.ndim == 2 else np.float32)
        scale = np.abs(array).max(axis=1 if path[-1].key == "table" else 0, keepdims=True) / 127
        return {"int8": np.round(array / np.maximum(scale, 1e-30)).astype(np.int8), "scale": scale}

    return jax.tree.map_with_path(quantize_array, params)


def dequantize_params(tree: PyTree) -> PyTree:
    """Converts `tree`, an output of `quantize_params`, back to float32 arrays."""
    if not isinstance(tree, dict):
        return np.asarray(tree, np.float32)
    if "int8" in tree:
        return tree["int8"] * tree["scale"]
    return {name: dequantize_params(subtree) for name, subtree in tree.items()}
