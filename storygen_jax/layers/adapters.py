"""Low-rank adaptation (LoRA, Hu et al. 2021): a small parameter tree that mirrors a frozen base tree.

During training, `Dense` and `Embedding` apply it from the `adapters` collection. For decoding it is merged.
"""

from typing import Any

import numpy as np

from storygen_jax.tokens import RESERVED_TOKEN_COUNT

ParamTree = dict[str, Any]


def init_lora_params(base_params: ParamTree, rank: int, rng: np.random.Generator) -> ParamTree:
    """Creates adapters that initially leave the base model's outputs unchanged.

    Args:
        base_params: The frozen parameters.
        rank: Rank of each kernel's update.
        rng: Generator for the down projections.

    Returns:
        `down` and `up` for each kernel, and `rows` for the reserved tokens of each embedding table.
        Normalization layers, biases and position embeddings get no adapter.
    """
    if "kernel" in base_params:
        input_width, output_width = base_params["kernel"].shape
        down = rng.normal(0, input_width**-0.5, (input_width, rank)).astype(np.float32)
        return {"down": down, "up": np.zeros((rank, output_width), np.float32)}
    if "table" in base_params:
        return {"rows": np.zeros((RESERVED_TOKEN_COUNT, base_params["table"].shape[1]), np.float32)}
    return {
        name: init_lora_params(subtree, rank, rng)
        for name, subtree in base_params.items()
        if isinstance(subtree, dict) and "scale" not in subtree
    }


def merge_lora_param(path: tuple[str, ...], base_array: np.ndarray, adapters: ParamTree) -> np.ndarray:
    """Adds a parameter's LoRA update, if it has one.

    Args:
        path: Keys of the parameter in the base tree.
        base_array: Its frozen float32 value, which is modified in place.
        adapters: The whole adapter tree.

    Returns:
        `base_array`.
    """
    for key in path[:-1]:
        adapters = adapters.get(key, {})
    if path[-1] == "kernel" and adapters:
        base_array += adapters["down"] @ adapters["up"]
    elif path[-1] == "table" and adapters:
        base_array[:RESERVED_TOKEN_COUNT] += adapters["rows"]
    return base_array
