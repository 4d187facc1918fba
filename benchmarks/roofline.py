"""Roofline lower bounds on run time: the FLOPs of the matmuls, or reading the weights once per step."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from storygen_jax.runtime.backend import resolve_compute_dtype

Workload = dict[str, Any]
FORWARD_FLOPS = 2
"""FLOPs per weight and token in a forward pass."""
TRAINING_FLOPS = 6
"""FLOPs per weight and token in a forward and a backward pass."""


class Cost(NamedTuple):
    """Compute and memory traffic, per unit of a workload or per second of a device."""

    flops: float
    bytes_read: float = 0


def measure_peak_rates() -> Cost:
    """Returns the FLOPs and bytes read per second that XLA reaches on the default device."""
    square_matrix = jnp.ones((2048, 2048), resolve_compute_dtype("auto", jax.devices()[0]))
    tall_matrix = jnp.ones((2**17, 1024))
    return Cost(
        2 * 2048**3 / _measure_min_seconds(jax.jit(lambda x: x @ x), square_matrix),
        tall_matrix.nbytes / _measure_min_seconds(jax.jit(lambda x: x @ x[0]), tall_matrix),
    )


def estimate_gru_training_cost(workload: Workload) -> Cost:
    """Returns the cost per story of training the attentional GRU on `workload`."""
    model = workload["settings"]["model"]
    width = model["width"]
    embedding_size = model["embedding"]
    cell_weights = 3 * width * (embedding_size + (2 * model["layers"] - 1) * width)
    decoder_weights = cell_weights + width * (6 * width + embedding_size + workload["vocabulary"])
    encoder_macs = _compute_mean_length(workload, "context") * (cell_weights + width**2)
    decoder_macs = _compute_mean_length(workload, "ending") * decoder_weights
    return Cost(TRAINING_FLOPS * (encoder_macs + decoder_macs))


def estimate_transformer_training_cost(workload: Workload) -> Cost:
    """Returns the cost per story token of training the Transformer on `workload`."""
    title_length = _compute_mean_length(workload, "title")
    story_length = _compute_mean_length(workload, "story")
    return Cost(TRAINING_FLOPS * _count_transformer_macs(workload, title_length, story_length) / story_length)


def estimate_joint_training_cost(workload: Workload) -> Cost:
    """Returns the cost per story of LATENT's joint stage on `workload`.

    Three outlines are sampled. Two train the planner, one trains the generator, and one is its baseline.
    """
    title_length = _compute_mean_length(workload, "title")
    story_length = _compute_mean_length(workload, "story")
    outline_length = workload["longest"]["outline"]
    planner_macs = _count_transformer_macs(workload, title_length, outline_length)
    generator_macs = _count_transformer_macs(workload, title_length + outline_length, story_length)
    summarizer_macs = _count_transformer_macs(
        workload, title_length + story_length, outline_length, "story_encoder_layers"
    )
    trained_macs = 2 * planner_macs + generator_macs
    return Cost(TRAINING_FLOPS * trained_macs + FORWARD_FLOPS * (trained_macs + summarizer_macs))


def estimate_beam_search_cost(workload: Workload) -> Cost:
    """Returns the cost per title of beam search on `workload`, with float32 weights."""
    model = workload["settings"]["model"]
    step_count = workload["written"]
    if model["kind"] == "causal":
        width = model["width"]
        kv_head_ratio = model["key_heads"] / model["heads"]
        layer_weights = width * ((2 + 2 * kv_head_ratio) * width + 3 * model["feed_forward"])
        weight_count = model["layers"] * layer_weights + width * workload["vocabulary"]
    else:
        weight_count = _count_transformer_macs(workload, 0, 1)
    return Cost(
        FORWARD_FLOPS * weight_count * step_count * workload["beam"],
        4 * weight_count * step_count / len(workload["title"]),
    )


def _count_transformer_macs(
    workload: Workload, source_length: float, target_length: float, depth_key: str = "encoder_layers"
) -> float:
    """Returns the multiply-accumulates (weights times tokens) of a forward pass with one encoder."""
    model = workload["settings"]["model"]
    width = model["width"]
    decoder_depth = model["decoder_layers"]
    layer_weights = width * (4 * width + 2 * model["feed_forward"])
    source_weights = model[depth_key] * layer_weights + decoder_depth * 2 * width**2
    target_weights = decoder_depth * (layer_weights + 2 * width**2) + width * workload["vocabulary"]
    return source_length * source_weights + target_length * target_weights


def _compute_mean_length(workload: Workload, column: str) -> float:
    return float(np.mean([len(row) for batch in workload["batches"] for row in batch[column]]))


def _measure_min_seconds(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    """Returns the minimum duration of eight calls of `function(x)`."""

    def time_call() -> float:
        start_time = time.perf_counter()
        function(x).block_until_ready()
        return time.perf_counter() - start_time

    return min(time_call() for _ in range(8))
