"""Benchmark cases: workloads of tokenized stories and model sizes, and the implementations to time."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import storygen_jax as sg
from benchmarks import roofline
from storygen_jax.api.inputs import resolve_settings
from storygen_jax.data.ragged import Examples
from storygen_jax.pretrained.base_model import BaseModel

Workload = dict[str, Any]

BEAM_SIZE = 4
OUTPUT_LENGTH = 56
"""Tokens in every hypothesis, so that no implementation gains from stopping early."""


@dataclass(frozen=True)
class WorkloadOptions:
    """Command-line options that determine the workloads.

    Attributes:
        data: Story files; empty for the sample stories.
        batch_count: Training steps per pass.
        title_count: Titles per pass, for cases without a fixed count.
        config_size: "tiny", "small" or "paper".
    """

    data: list[str]
    batch_count: int
    title_count: int
    config_size: str = "paper"


@dataclass(frozen=True)
class BenchmarkCase:
    """A workload and the implementations that are timed on it.

    Attributes:
        unit: Unit of the throughput, such as "tokens".
        build_workload: Returns the JSON-serializable workload.
        estimate_cost: Returns the minimum FLOPs and memory traffic per unit.
        storygen_factory: Name of a runner factory in `benchmarks.storygen`.
        peer_factories: Maps each peer's label to a "module:factory" in `benchmarks.peers`.
    """

    unit: str
    build_workload: Callable[[WorkloadOptions], Workload]
    estimate_cost: Callable[[Workload], roofline.Cost]
    storygen_factory: str
    peer_factories: Mapping[str, str]


def build_training_workload(config: str, columns: tuple[str, ...], options: WorkloadOptions) -> Workload:
    """Builds a training workload with the peers' batches.

    Each batch holds stories of equal length, which is finer bucketing than storygen-jax uses.

    Args:
        config: Name of a packaged config, without its size.
        columns: Token columns of each batch. The last one is the primary sort key.
        options: Data files, config size and batch count.
    """
    workload, examples = _prepare_base_workload(config, options)
    batch_size = workload["settings"]["train"]["batch_size"]
    order = np.lexsort([examples[name].lengths for name in columns])
    batch_indices = order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)
    token_counts = sum(examples[name].lengths[batch_indices].sum(1) for name in columns)
    batch_indices = batch_indices[np.argsort(token_counts)]
    selected = batch_indices[select_evenly_spaced_indices(len(batch_indices), options.batch_count)]
    batches = [
        {name: _gather_token_lists(examples, name, indices) for name in columns} for indices in selected
    ]
    return workload | {"batches": batches}


def build_joint_training_workload(options: WorkloadOptions) -> Workload:
    """Builds the workload of LATENT's joint stage, with a quarter of `options.batch_count` batches."""
    options = dataclasses.replace(options, batch_count=max(options.batch_count // 4, 1))
    return build_training_workload("latent", ("title", "story"), options)


def build_beam_search_workload(config: str, title_count: int | None, options: WorkloadOptions) -> Workload:
    """Builds a beam search workload from validation titles and outlines.

    Args:
        config: Name of a packaged config, without its size.
        title_count: Maximum number of titles; None means `options.title_count`.
        options: Data files and config size.
    """
    workload, examples = _prepare_base_workload(config, options, use_validation=True)
    indices = np.arange(min(title_count or options.title_count, len(examples["title"])))
    workload |= {name: _gather_token_lists(examples, name, indices) for name in ("title", "outline")}
    return workload | {"beam": BEAM_SIZE, "written": OUTPUT_LENGTH}


def select_evenly_spaced_indices(length: int, count: int) -> np.ndarray:
    """Returns the midpoints of `count` equal intervals of `range(length)`, for a stratified sample."""
    return ((np.arange(count) + 0.5) * length / count).astype(int)


def _prepare_base_workload(
    config: str, options: WorkloadOptions, use_validation: bool = False
) -> tuple[Workload, Examples]:
    """Returns the fields common to all workloads, and the training or validation examples."""
    config = f"{config}:{options.config_size}"
    settings = resolve_settings(config, None)
    dataset = sg.prepare(config, options.data)
    base = BaseModel.from_settings(settings)
    workload = {
        "config": config,
        "data": options.data,
        "settings": dataclasses.asdict(dataclasses.replace(settings, model=base.model) if base else settings),
        "base": base and str(base.source.directory),
        "vocabulary": dataset.codec.vocabulary.size,
        "longest": dataset.codec.longest,
    }
    return workload, dataset.validation if use_validation else dataset.train


def _gather_token_lists(examples: Examples, column: str, indices: np.ndarray) -> list[list[int]]:
    return [examples[column].get_row(index).tolist() for index in indices]


def _make_beam_search_case(
    config: str, title_count: int | None, peer_factories: Mapping[str, str]
) -> BenchmarkCase:
    return BenchmarkCase(
        "titles",
        functools.partial(build_beam_search_workload, config, title_count),
        roofline.estimate_beam_search_cost,
        "make_beam_search_runner",
        peer_factories,
    )


_BART_PEERS = {
    "transformers": "beam_search:make_bart_runner",
    "CTranslate2": "ctranslate:make_intra_threaded_runner",
}
_LLAMA_PEERS = {
    "transformers": "beam_search:make_llama_runner",
    "transformers, bfloat16": "beam_search:make_llama_bfloat16_runner",
}
BENCHMARK_CASES = {
    "gru": BenchmarkCase(
        "stories",
        functools.partial(build_training_workload, "seq2seq", ("context", "ending")),
        roofline.estimate_gru_training_cost,
        "make_story_training_runner",
        {"PyTorch": "training:make_gru_runner", "PyTorch, compiled": "training:make_compiled_gru_runner"},
    ),
    "transformer": BenchmarkCase(
        "tokens",
        functools.partial(build_training_workload, "direct", ("title", "story")),
        roofline.estimate_transformer_training_cost,
        "make_token_training_runner",
        {
            "PyTorch": "training:make_transformer_runner",
            "PyTorch, compiled": "training:make_compiled_transformer_runner",
        },
    ),
    "joint": BenchmarkCase(
        "stories",
        build_joint_training_workload,
        roofline.estimate_joint_training_cost,
        "make_story_training_runner",
        {"PyTorch with generate": "training:make_joint_stage_runner"},
    ),
    "beam-one": _make_beam_search_case("direct", 1, _BART_PEERS),
    "beam-many": _make_beam_search_case(
        "direct", None, _BART_PEERS | {"CTranslate2, a batch a core": "ctranslate:make_inter_threaded_runner"}
    ),
    "large-one": _make_beam_search_case("pretrained_story", 1, _LLAMA_PEERS),
    "large-many": _make_beam_search_case("pretrained_story", 16, _LLAMA_PEERS),
}
