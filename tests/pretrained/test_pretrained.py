"""Tests the `pretrained_*` configs on a small random Llama in Hugging Face format."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from fixtures import (
    CAUSAL,
    STORIES,
    build_roles,
    compute_sigmoid,
    compute_softmax,
    flatten_tree,
    make_random_batch,
    write_stories,
)
from flax.traverse_util import path_aware_map

import storygen_jax as sg
from storygen_jax.api.inputs import resolve_data_files, resolve_settings
from storygen_jax.config.loading import override_settings
from storygen_jax.data.examples import Example
from storygen_jax.data.prepare import prepare_dataset
from storygen_jax.jobs.generator import build_generator_job
from storygen_jax.jobs.job import TrainingResources
from storygen_jax.layers.adapters import init_lora_params, merge_lora_param
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.pretrained.hub import resolve_model_directory
from storygen_jax.recipes.registry import make_roles
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run
from storygen_jax.text.codec import Codec
from storygen_jax.tokens import EOS, RESERVED_TOKEN_COUNT, SEP

PIECES = ["<s>", "</s>", "\n", "▁", *"abcdefghijklmnopqrstuvwxyz.,!'", "▁a", "at", "▁c", "▁cat", "C"]
LLAMA_CONFIG = {
    **{"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 50, "rms_norm_eps": 0.01},
    **{"bos_token_id": 0, "eos_token_id": 1},
}
LOWERCASE_OVERRIDES = {"data.cased": False}
SHORT_RUN_OVERRIDES = {
    "train.steps": 10,
    "train.epochs": 0,
    "train.validate_every": 5,
    "train.buckets": 1,
    "train.warmup": 1,
    "mesh.devices": 1,
}


def write_base_model(directory, seed=0):
    """Writes a random bfloat16 Llama in two shards, with a tokenizer that prepends ▁, as in Llama 2."""
    rng = np.random.default_rng(seed)
    shapes = {"model.embed_tokens": (40, 16), "lm_head": (40, 16)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{n}_proj": (16 if n in "qo" else 8, 16) for n in "qkvo"}
        shapes |= {
            f"{layer}.mlp.{n}_proj": (16, 24) if n == "down" else (24, 16) for n in ("gate", "up", "down")
        }
        shapes |= {f"{layer}.{n}_layernorm": (16,) for n in ("input", "post_attention")}
    shapes["model.norm"] = (16,)
    tensors = {
        f"{n}.weight": rng.normal(len(s) == 1, 0.3, s).astype(ml_dtypes.bfloat16) for n, s in shapes.items()
    }
    shard_by_tensor = {name: f"model-{1 + ('layers' in name)}.safetensors" for name in tensors}
    directory.mkdir()
    for shard in set(shard_by_tensor.values()):
        safetensors.numpy.save_file(
            {n: t for n, t in tensors.items() if shard_by_tensor[n] == shard}, directory / shard
        )
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    merges = [["▁", "a"], ["a", "t"], ["▁", "c"], ["▁c", "at"]]
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(PIECES)}, "merges": merges}
    documents = {
        "config.json": LLAMA_CONFIG,
        "model.safetensors.index.json": {"weight_map": shard_by_tensor},
        "tokenizer.json": {
            "version": "1.0",
            "model": model,
            "pre_tokenizer": metaspace,
            "decoder": metaspace,
        },
    }
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document))
    return directory


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return write_base_model(tmp_path_factory.mktemp("base") / "little-llama")


@pytest.fixture(scope="module")
def train_model(base_directory, tmp_path_factory):
    stories = write_stories(tmp_path_factory.mktemp("stories") / "stories.csv")

    def train_config(config, overrides=(), **options):
        overrides = SHORT_RUN_OVERRIDES | {"model.pretrained": base_directory} | dict(overrides)
        directory = tmp_path_factory.mktemp(config) / "run"
        return sg.train(config, directory, stories, validation=stories, overrides=overrides, **options)

    return train_config


@pytest.fixture(scope="module")
def lora_run(train_model):
    return train_model("pretrained_story", LOWERCASE_OVERRIDES | {"joint.length_factor": 0.125})


def test_logits_match_numpy_llama_on_newline_separated_texts(base_directory):
    settings = resolve_settings(
        "pretrained_direct", {"model.pretrained": base_directory} | LOWERCASE_OVERRIDES
    )
    base_model = BaseModel.from_settings(settings)
    codec = base_model.make_codec(settings)
    tensors = {
        name.removesuffix(".weight"): tensor.astype(np.float32)
        for path in base_directory.glob("*.safetensors")
        for name, tensor in safetensors.numpy.load_file(path).items()
    }
    title = codec.encode([["cat"]])
    story = codec.encode([["a", "cat", "."], ["at", "!"]])
    assert codec.decode(story) == "A cat. At!"
    tokens = [PIECES.index(piece) for piece in ("<s>", "▁cat", "\n", "▁a", "▁cat", ".", "\n", "▁a", "t", "!")]

    def apply_rms_norm(name, x):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 0.01) * tensors[name]

    def apply_reference_rope(x):
        z = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.arange(10)[:, None] * [1, 50**-0.5])
        return np.hstack([z.real, z.imag])

    x = tensors["model.embed_tokens"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        h = apply_rms_norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            np.split(h @ tensors[f"{layer}.self_attn.{n}_proj"].T, 4 if n == "q" else 2, 1) for n in "qkv"
        )
        scores = [
            np.where(np.tri(10), apply_reference_rope(q[i]) @ apply_reference_rope(k[i // 2]).T / 2, -np.inf)
            for i in range(4)
        ]
        x = (
            x
            + np.hstack([compute_softmax(scores[i]) @ v[i // 2] for i in range(4)])
            @ tensors[f"{layer}.self_attn.o_proj"].T
        )
        h = apply_rms_norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (h @ tensors[f"{layer}.mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate * compute_sigmoid(gate) * up) @ tensors[f"{layer}.mlp.down_proj"].T
    expected = apply_rms_norm("model.norm", x)[2:] @ tensors["lm_head"].T

    resolved_settings = override_settings(
        settings, {f"model.{key}": value for key, value in vars(base_model.model).items()}
    )
    batch = {"title": np.array([title]), "story": np.array([story])}
    output = jax.jit(make_roles(resolved_settings, codec)["generator"].predict)(
        ModelVariables({"shared": base_model.load_params(codec)}), batch
    )
    logits = output.logits_BxTxV[0]
    np.testing.assert_allclose(logits[:, RESERVED_TOKEN_COUNT:], expected[:, : len(PIECES)], atol=1e-4)
    np.testing.assert_allclose(logits[:, [EOS, SEP]], expected[:, [1, 2]], atol=1e-4)


def test_proper_nouns_are_encoded_capitalized_before_and_after_fine_tuning(base_directory, tmp_path):
    def build_codec(sentence, inherited_codec):
        stories = write_stories(
            tmp_path / "stories.csv", [(f"t{'a' * n}", *[sentence] * 4, f"{'a' * n}.") for n in range(1, 9)]
        )
        prepared = prepare_dataset(
            resolve_data_files(stories, stories), "story", settings.data, inherited_codec
        ).codec
        return Codec.from_json(prepared.to_json())

    settings = resolve_settings(
        "pretrained_direct", {"model.pretrained": base_directory} | LOWERCASE_OVERRIDES
    )
    initial_codec = build_codec(
        "It bit Cat but cat't at a cab.", BaseModel.from_settings(settings).make_codec(settings)
    )
    for codec in (initial_codec, build_codec("It bit a cat at Cab.", initial_codec)):
        ids = codec.encode([["cat's", "cab"]])
        assert codec.vocabulary.get_token_name(codec.encode_word("cat't")[0]) == "▁cat"
        assert [codec.vocabulary.get_token_name(token) for token in ids[:-1]] == [
            "▁",
            "C",
            "at",
            "'",
            "s",
            "▁c",
            "a",
            "b",
        ]
        assert codec.vocabulary.decode(ids) == ["cat's", "cab"]


def test_lora_is_identity_at_init_and_matches_merged_params():
    roles, variables = build_roles(CAUSAL)
    rng = np.random.default_rng(0)
    base_params = jax.device_get(variables.params["shared"])
    compute_scores = jax.jit(roles["generator"].compute_log_probabilities)
    initial_lora = init_lora_params(base_params, 2, rng)
    batch = make_random_batch()
    perturbed_lora = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f4"), initial_lora)
    base_scores, initial_scores, unmerged_scores = (
        compute_scores(p, batch)
        for p in (
            variables,
            *(ModelVariables({"shared": a}, base=base_params) for a in (initial_lora, perturbed_lora)),
        )
    )
    np.testing.assert_allclose(initial_scores, base_scores, atol=1e-5)
    merged_params = path_aware_map(
        lambda path, array: merge_lora_param(path, array.copy(), perturbed_lora), base_params
    )
    np.testing.assert_allclose(
        unmerged_scores,
        compute_scores(ModelVariables({"shared": merged_params}), batch),
        atol=1e-4,
    )
    assert np.abs(unmerged_scores - base_scores).max() > 0.1


def test_lora_trains_through_joint_stage_and_only_adapters_are_saved(lora_run, base_directory):
    losses = [(r["stage"], r["loss"]) for r in read_metrics(lora_run) if r["split"] == "validation"]
    assert [stage for stage, _ in losses] == ["shared"] * 3 + ["joint"] * 2 and losses[2][1] < losses[0][1]
    names = {path[-1].key for path, _ in jax.tree.leaves_with_path(Run.open(lora_run).load_params())}
    assert names == {"down", "up", "rows"}
    assert str(base_directory.parent) not in (lora_run / "run.json").read_text()
    story = sg.load(lora_run).write("A cat", beam_size=1)
    assert story.outline and story.text


@pytest.mark.parametrize("config", ["pretrained_story:small", "pretrained_direct", "pretrained_ending:small"])
def test_init_from_loads_lora_params_at_any_config_size(lora_run, base_directory, config):
    settings = resolve_settings(config, {"model.pretrained": base_directory} | LOWERCASE_OVERRIDES)
    job = build_generator_job(
        lora_run.parent / "new",
        settings,
        resolve_data_files(()),
        np.float32,
        TrainingResources(init_from=lora_run),
    )
    np.testing.assert_array_equal(
        flatten_tree(job.variables.params), flatten_tree(Run.open(lora_run).load_params())
    )


def test_rematerialization_preserves_gradients(monkeypatch):
    roles, variables = build_roles(CAUSAL)
    batch = make_random_batch()

    def compute_gradient():
        gradient_function = jax.grad(
            lambda p: roles["generator"].compute_log_probabilities(p, batch, jax.random.key(0)).sum()
        )
        traced = jax.jit(gradient_function).trace(variables)
        return "prevent_cse" in str(traced.jaxpr), flatten_tree(traced.lower().compile()(variables))

    baseline = compute_gradient()
    monkeypatch.setattr("storygen_jax.networks.causal.MAX_STORED_ATTENTION_SCORES", 0)
    rematerialized = compute_gradient()
    assert rematerialized[0] and not baseline[0]
    np.testing.assert_allclose(rematerialized[1], baseline[1], atol=1e-4)


def test_layout_tokens_of_base_model_are_never_generated(lora_run):
    engine = sg.load(lora_run).engine("story")
    layout_tokens = [RESERVED_TOKEN_COUNT + PIECES.index("\n")]
    example = Example({"title": [40, EOS], "outline": [40, EOS]}, guidance_tokens=layout_tokens)
    guided_settings = override_settings(engine.settings.decode, {"guidance": 20.0, "beam_size": 1})
    assert not set(layout_tokens) & set(
        engine.generate_tokens("generator", [example], guided_settings, 1, 0)[0][0]
    )
    vocabulary = Run.open(resolve_model_directory("large", "story")).codec.vocabulary
    layout_token_names = {
        vocabulary.get_token_name(token) for token in np.flatnonzero(vocabulary.get_layout_token_mask())
    }
    assert {"<|endoftext|>", "Ċ"} <= layout_token_names and not {"Ġ", ".", "Ã", "</s>"} & layout_token_names


def test_lora_export_requires_matching_base_model(lora_run, base_directory, tmp_path, monkeypatch):
    export = sg.export(lora_run, tmp_path / "export", precision="int8")
    monkeypatch.setenv("STORYGEN_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(sg.StorygenError, match="requires base model little-llama; set --base"):
        sg.load(export)
    with pytest.raises(sg.StorygenError, match="base model checksum mismatch"):
        sg.load(export, base=write_base_model(tmp_path / "little-llama", seed=1))
    with pytest.raises(sg.StorygenError, match="nowhere is not a directory"):
        sg.load(export, base=tmp_path / "nowhere")
    models = sg.load(export, base=shutil.copytree(base_directory, tmp_path / "renamed")), sg.load(lora_run)
    quantized, exact = (
        model.score("A cat", "A cat ate.", outline="A cat.").log_probability for model in models
    )
    assert quantized == pytest.approx(exact, rel=0.01)


@pytest.mark.slow
def test_ending_model_inits_from_story_lora_when_sharded_and_conditions_on_keyphrases(train_model, lora_run):
    run = train_model("pretrained_ending", {"mesh.devices": 4, "mesh.shards": 2}, init_from=lora_run)
    engine = sg.load(run).engine("ending")
    row = {"context": [40, 42, EOS], "ending": [39, EOS]}
    first_scores, second_scores = engine.compute_log_probabilities(
        "generator", [row | {"keyphrases": [k, EOS]} for k in (40, 42)]
    )
    assert np.abs(first_scores - second_scores).max() > 0.01
    with pytest.raises(sg.StorygenError, match="adapter_rank: 8 -> 4"):
        train_model("pretrained_ending", {"model.adapter_rank": 4}, init_from=lora_run)


def test_multitask_config_rejects_lowercase_parent(train_model, lora_run):
    with pytest.raises(sg.StorygenError, match="reads lower-case text, so recipe multitask cannot"):
        train_model("pretrained_multitask", init_from=lora_run)


@pytest.mark.slow
def test_multitask_lora_trains_and_continues_prefix(train_model):
    run = train_model("pretrained_multitask")
    assert {record["stage"] for record in read_metrics(run)} == {"shared"}
    story = sg.load(run).write("a cat", outline="a cat ate.", prefix="a  cat", samples=2, max_length=8)
    assert story.text.startswith("a  cat") and story.text != "a  cat"


@pytest.mark.slow
def test_fully_fine_tuned_run_loads_without_base_model(train_model, base_directory, tmp_path):
    base_copy = shutil.copytree(base_directory, tmp_path / "own")
    run = train_model("pretrained_direct", {"model.adapter_rank": 0, "model.pretrained": base_copy})
    shutil.rmtree(base_copy)
    assert flatten_tree(Run.open(run).load_params()).size > 5000 and sg.load(run).write(STORIES[0][0]).text
