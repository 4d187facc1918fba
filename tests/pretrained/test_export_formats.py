"""Tests the files of the transformers and peft exports. No test here needs torch."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from base_models import copy_reference_model, open_base_model

import storygen_jax as sg
from storygen_jax.api.inputs import resolve_settings
from storygen_jax.cli import main
from storygen_jax.layers.adapters import init_lora_params
from storygen_jax.runs.checkpoints import CheckpointStore
from storygen_jax.runs.run import Run, RunMetadata
from storygen_jax.text.vocabulary import HuggingFaceTokenizer
from storygen_jax.tokens import EOS, RESERVED_TOKEN_COUNT, SEP


def write_run(directory, name, has_adapters=True):
    """Writes a run with random adapters, or with those adapters merged. Returns it and its merged params."""
    base_model, codec = open_base_model(copy_reference_model(name, directory / name))
    rng = np.random.default_rng(0)
    adapters = jax.tree.map(
        lambda array: rng.normal(0, 0.1, array.shape).astype(np.float32),
        init_lora_params(base_model.load_params(codec), base_model.model.adapter_rank, rng),
    )
    merged_params = base_model.load_params(codec, adapters)
    settings = dataclasses.replace(resolve_settings("pretrained_direct", {}), model=base_model.model)
    metadata = RunMetadata("hash", "split", 1, base=base_model.identity if has_adapters else None)
    run = Run(directory / "run", settings, codec, metadata)
    run.write_manifest()
    with closing(CheckpointStore(run.path)) as checkpoints:
        checkpoints.save_checkpoint(0, {}, best={"shared": adapters if has_adapters else merged_params})
    return run, merged_params


def read_added_token_ids(directory):
    added_tokens = json.loads((directory / "tokenizer.json").read_text(encoding="utf-8"))["added_tokens"]
    return {token["content"]: token["id"] for token in added_tokens}


@pytest.mark.parametrize(("name", "has_adapters"), [("gpt2", True), ("llama2", False), ("qwen3", True)])
def test_transformers_export_holds_merged_params_and_reserved_tokens(name, has_adapters, tmp_path):
    run, expected = write_run(tmp_path, name, has_adapters)
    output = sg.export(run.path, tmp_path / "export", format="transformers")
    base_model, codec = open_base_model(output)
    params = base_model.load_params(codec)
    for layer in expected.keys() - {"embedding", "markers", "output"}:
        jax.tree.map(np.testing.assert_array_equal, params[layer], expected[layer])
    ids = {piece: RESERVED_TOKEN_COUNT + token for piece, token in read_added_token_ids(output).items()}
    expected_outputs = expected.get("output", expected["embedding"])["table"]
    for actual_row, expected_row in [
        (params["embedding"]["table"][ids["<|story|>"]], expected["markers"]["table"][2]),
        (params["embedding"]["table"][ids["<|sentence|>"]], expected["embedding"]["table"][SEP]),
        (params["output"]["table"][ids["<|sentence|>"]], expected_outputs[SEP]),
        (params["output"]["table"][ids["<|end_of_segment|>"]], expected_outputs[EOS]),
        (params["output"]["table"][ids["<|story|>"]], expected_outputs[ids["<|story|>"]]),
    ]:
        np.testing.assert_array_equal(actual_row, expected_row)

    tokenizer = tokenizers.Tokenizer.from_str((output / "tokenizer.json").read_text(encoding="utf-8"))
    text_ids = np.add(HuggingFaceTokenizer(tokenizer).encode(" A cat."), RESERVED_TOKEN_COUNT)
    assert [*text_ids, EOS] == run.codec.encode([["A", "cat."]])
    assert "<|title|> TITLE<|story|>" in (output / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_peft_adapter_added_to_base_equals_transformers_export(name, tmp_path):
    run, _ = write_run(tmp_path, name)
    for export_format in ("transformers", "peft"):
        output = tmp_path / export_format
        assert main(["export", f"--model={run.path}", f"--output={output}", f"--format={export_format}"]) == 0
    expected = safetensors.numpy.load_file(tmp_path / "transformers" / "model.safetensors")
    factors = safetensors.numpy.load_file(tmp_path / "peft" / "adapter_model.safetensors")
    source = open_base_model(tmp_path / name)[0].source
    end_id = read_added_token_ids(tmp_path / "transformers")["<|end_of_segment|>"]
    for tensor_name, expected_tensor in expected.items():
        prefix = f"base_model.model.{tensor_name.removesuffix('weight')}"
        is_tied = name == "gpt2" and tensor_name == "lm_head.weight"
        tensor = source.read_tensor("wte.weight" if is_tied else tensor_name)[: len(expected_tensor)]
        if f"{prefix}lora_embedding_A" in factors:
            update = (factors.pop(f"{prefix}lora_embedding_B") @ factors.pop(f"{prefix}lora_embedding_A")).T
            tensor = tensor + update[: len(tensor)]
        elif f"{prefix}lora_A.weight" in factors:
            update = factors.pop(f"{prefix}lora_B.weight") @ factors.pop(f"{prefix}lora_A.weight")
            tensor = tensor + (update.T if ".h." in tensor_name else update[: len(tensor)])
        if tensor_name == "lm_head.weight":
            # An adapter ends a segment with the base model's own EOS, of ID 1.
            tensor[end_id] = tensor[1]
            tensor[1] = expected_tensor[1]
        np.testing.assert_allclose(tensor, expected_tensor, atol=1e-6)
    assert not factors


def test_unsupported_export_is_rejected_without_output(tmp_path):
    run, _ = write_run(tmp_path, "qwen2", has_adapters=False)
    lowercase_export = Path(__file__).parents[1] / "formats" / "1" / "export"
    for model, options, message in [
        (run.path, {"format": "peft"}, "has no LoRA adapters"),
        (run.path, {"format": "transformers", "precision": "int8"}, "not int8"),
        (run.path, {"format": "transformers", "overrides": {"decode.top_k": 1}}, "takes no overrides"),
        (run.path, {"format": "gguf"}, "format must be"),
        (lowercase_export, {"format": "transformers"}, "needs a run with model.pretrained"),
    ]:
        with pytest.raises(sg.StorygenError, match=message):
            sg.export(model, tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()
