"""Tests each base architecture against logits that transformers computed (references/generate.py)."""

import dataclasses
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from base_models import (
    ARCHITECTURE_NAMES,
    PIECES,
    copy_reference_model,
    make_tokenizer_definition,
    open_base_model,
)

import storygen_jax as sg
from storygen_jax.layers.attention import DecodeStep
from storygen_jax.networks.causal import CausalTransformer
from storygen_jax.pretrained.architectures import export_config, import_config
from storygen_jax.pretrained.tensor_layout import list_param_layouts
from storygen_jax.tokens import EOS, RESERVED_TOKEN_COUNT


@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_teacher_forced_and_cached_logits_match_transformers(name, tmp_path):
    base_model, codec = open_base_model(copy_reference_model(name, tmp_path / name))
    expected = np.load(tmp_path / name / "expected.npz")
    # The title marker starts as BOS, and the story marker as the newline at index 6.
    token_ids = expected["token_ids"] + RESERVED_TOKEN_COUNT
    title, story = (np.array([[*ids, EOS]]) for ids in (token_ids[1:6], token_ids[7:]))
    network = CausalTransformer(codec.vocabulary.size, jnp.float32, base_model.model, ("title", "story"))

    def compute_logits(module):
        logits_TxV = module([], np.hstack([title, story])).logits_BxTxV[0]
        if name not in ("gpt2", "qwen3"):  # These two cover every setting that `decode_step` reads.
            return logits_TxV, logits_TxV[6]
        memory, state = module.init_decode_state([title], 1, 1)
        return logits_TxV, module.decode_step(memory, state, story[:, :1], DecodeStep(jnp.array(0), None))[0][
            0, 0
        ]

    logits, cached_logits = jax.jit(lambda params: network.apply({"params": params}, method=compute_logits))(
        base_model.load_params(codec)
    )
    expected_logits = expected["logits"][:, : len(PIECES)]
    np.testing.assert_allclose(logits[:, RESERVED_TOKEN_COUNT:], expected_logits, atol=1e-4)
    np.testing.assert_allclose(cached_logits[RESERVED_TOKEN_COUNT:], expected_logits[6], atol=1e-4)
    assert import_config(base_model.model, export_config(base_model.model)) == base_model.model


def test_sliding_window_limits_context_length(tmp_path):
    assert open_base_model(copy_reference_model("mistral", tmp_path / "a"))[1].context_length == 32
    unlimited = copy_reference_model("mistral", tmp_path / "b", sliding_window=None)
    assert open_base_model(unlimited)[1].context_length == 128


@pytest.mark.parametrize(
    ("name", "config_overrides", "message"),
    [
        ("llama3", {"model_type": "gemma"}, "model_type gemma; supported: gpt2, llama, mistral"),
        ("llama3", {"model_type": None}, "model_type None"),
        ("llama3", {"quantization_config": {"bits": 8}}, "is quantized"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type yarn"),
        ("llama3", {"rope_parameters": {"rope_type": "llama3"}}, "has no key 'factor'"),
        ("llama3", {"hidden_act": "relu"}, "hidden_act relu"),
        ("llama3", {"hidden_size": "16"}, "invalid value"),
        ("llama3", {"intermediate_size": 10}, r"shape \(12, 16\); config.json implies \(10, 16\)"),
        ("llama3", {"bos_token_id": 99}, "a row for token 99"),
        ("qwen2", {"tie_word_embeddings": False}, "no weights named lm_head.weight"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx True"),
    ],
)
def test_unsupported_or_inconsistent_config_is_rejected(name, config_overrides, message, tmp_path):
    with pytest.raises(sg.StorygenError, match=message):
        base_model, codec = open_base_model(copy_reference_model(name, tmp_path / name, **config_overrides))
        base_model.load_params(codec)


def test_integer_weights_are_rejected_without_quantization_config(tmp_path):
    path = copy_reference_model("qwen3", tmp_path / "base") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({name: tensor.astype(np.int8) for name, tensor in tensors.items()}, path)
    base_model, codec = open_base_model(path.parent)
    with pytest.raises(sg.StorygenError, match=r"is quantized .* has dtype I8"):
        base_model.load_params(codec)


def test_added_tokens_beyond_embedding_table_are_dropped(tmp_path):
    directory = copy_reference_model("gpt2", tmp_path / "base")
    added_pieces = [f"<pad{index}>" for index in range(5)]
    (directory / "tokenizer.json").write_text(json.dumps(make_tokenizer_definition(added_pieces)))
    base_model, codec = open_base_model(directory)
    assert len(base_model.load_params(codec)["embedding"]["table"]) == RESERVED_TOKEN_COUNT + 48


def test_peak_memory_of_loading_is_below_1_3_times_weights(tmp_path):
    base_model, codec = open_base_model(copy_reference_model("qwen2", tmp_path / "base"))
    settings = dataclasses.replace(base_model.model, width=128, feed_forward=512, layers=8)
    tensors = {"model.embed_tokens.weight": np.zeros((48, 128), np.float32)}
    for layout in list_param_layouts(settings):
        for name, width in layout.output_widths.items():
            tensors[name] = np.zeros((width, *layout.leading_shape), np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / "base" / "model.safetensors")
    tracemalloc.start()
    try:
        dataclasses.replace(base_model, model=settings).load_params(codec)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak_bytes / sum(tensor.nbytes for tensor in tensors.values()) < 1.3
