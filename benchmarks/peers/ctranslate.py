"""Beam search with CTranslate2 in float32, on random weights with DIRECT's dimensions."""

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import ctranslate2
import numpy as np

CORE_COUNT = len(os.sched_getaffinity(0))


def _make_beam_search_runner(thread_options: dict[str, int], workload: dict[str, Any]) -> Callable[[], int]:
    """Returns a function that decodes the titles of `workload` and returns their count."""
    vocabulary_tokens = ["<unk>", "<s>", "</s>", *map(str, range(3, workload["vocabulary"]))]
    with tempfile.TemporaryDirectory() as directory:
        _build_transformer_spec(workload["settings"]["model"], vocabulary_tokens).save(directory)
        translator = ctranslate2.Translator(directory, "auto", compute_type="float32", **thread_options)
    titles = [[vocabulary_tokens[token] for token in title] for title in workload["title"]]
    length_options = {"min_decoding_length": workload["written"], "max_decoding_length": workload["written"]}
    return lambda: len(
        translator.translate_batch(titles, beam_size=workload["beam"], max_batch_size=32, **length_options)
    )


make_intra_threaded_runner = functools.partial(_make_beam_search_runner, {"intra_threads": CORE_COUNT})
make_inter_threaded_runner = functools.partial(
    _make_beam_search_runner, {"inter_threads": CORE_COUNT, "intra_threads": 1}
)


def _build_transformer_spec(model: dict[str, Any], vocabulary_tokens: list[str]) -> Any:
    """Returns a post-norm Transformer specification with random weights."""
    width = model["width"]
    rng = np.random.default_rng(0)
    layer_counts = (model["encoder_layers"], model["decoder_layers"])
    spec = ctranslate2.specs.TransformerSpec.from_config(layer_counts, model["heads"], pre_norm=False)

    def sample_weights(output_size: int, input_size: int = width) -> np.ndarray:
        return rng.normal(0, input_size**-0.5, (output_size, input_size)).astype(np.float32)

    def set_sublayer_weights(sublayer: Any, linears: list[Any], weights: list[np.ndarray]) -> None:
        norm = sublayer.layer_norm
        norm.gamma = np.ones(width, np.float32)
        norm.beta = np.zeros(width, np.float32)
        for linear, weight in zip(linears, weights, strict=True):
            linear.weight = weight
            linear.bias = np.zeros(len(weight), np.float32)

    for embedding in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        embedding.weight = sample_weights(len(vocabulary_tokens))
    for layer in (*spec.encoder.layer, *spec.decoder.layer):
        hidden_size = model["feed_forward"]
        set_sublayer_weights(
            layer.self_attention,
            layer.self_attention.linear,
            [sample_weights(3 * width), sample_weights(width)],
        )
        set_sublayer_weights(
            layer.ffn,
            [layer.ffn.linear_0, layer.ffn.linear_1],
            [sample_weights(hidden_size), sample_weights(width, hidden_size)],
        )
    for layer in spec.decoder.layer:
        set_sublayer_weights(
            layer.attention,
            layer.attention.linear,
            [sample_weights(width), sample_weights(2 * width), sample_weights(width)],
        )
    spec.register_source_vocabulary(vocabulary_tokens)
    spec.register_target_vocabulary(vocabulary_tokens)
    spec.validate()
    return spec
