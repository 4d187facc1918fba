"""Tests that every train step, beam search and sampling lower for 32 TPU chips. Nothing is executed."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import CAUSAL, FUSION, GRU, IE_GA, LATENT, NETWORKS, SKELETON, STORIES, make_test_codec
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from multitask_fixtures import MULTITASK

from storygen_jax.api.inputs import resolve_settings
from storygen_jax.config.loading import override_settings
from storygen_jax.config.model_schema import BertSettings, CausalSettings
from storygen_jax.config.schema import DecodeSettings, TrainSettings
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import encode_stories
from storygen_jax.decoding.logits_processor import Constraints, SteeringParams
from storygen_jax.inference.engine import Engine
from storygen_jax.layers.adapters import init_lora_params
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.networks.bert import Bert
from storygen_jax.networks.causal import MIN_SCANNED_LAYERS
from storygen_jax.pretrained.architectures import import_config
from storygen_jax.recipes.judge import JUDGE, make_judge_stage
from storygen_jax.recipes.multitask import make_packed_objective
from storygen_jax.recipes.registry import get_recipe_spec, make_roles
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import init_role_params
from storygen_jax.runs.run import Run
from storygen_jax.runtime.sharding import make_batch_sharding, make_state_shardings
from storygen_jax.training.optimizers import make_optimizer
from storygen_jax.training.stage import Stage
from storygen_jax.training.step import CompiledSteps

pytestmark = pytest.mark.slow
MESH = AbstractMesh((8, 4), ("replica", "shard"), (AxisType.Auto,) * 2)


@pytest.fixture(autouse=True)
def mock_tpu_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


def make_sharded_shapes(tree, mesh=MESH):
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(
        lambda x, sharding: x.update(sharding=sharding), shapes, make_state_shardings(mesh, shapes)
    )


def make_abstract_batch(names, shape, sharding):
    return {
        name: jax.ShapeDtypeStruct(shape, "f4" if name == "keyphrase_scores" else "i4", sharding=sharding)
        for name in names
    }


def can_lower_for_tpu(function, *arguments):
    exported = jax.export.export(function, platforms=["tpu"])(*arguments)
    return (exported.nr_devices, exported.platforms) == (32, ("tpu",))


def can_lower_train_step(stage, params, optimizer="adam"):
    settings = TrainSettings(optimizer=optimizer, clip_norm=1.0)
    steps = CompiledSteps(
        stage, make_optimizer(settings, lambda _: 0.1), settings, MESH, (0, 0), params, None
    )
    batch = make_abstract_batch(stage.train, (1, 64, 8), make_batch_sharding(MESH))
    state = make_sharded_shapes(jax.eval_shape(steps._init_train_state, params))
    return can_lower_for_tpu(steps._jit_train, state, None, batch, steps._keys, np.int32(0))


def build_abstract_roles(settings):
    codec = dataclasses.replace(make_test_codec(), settings=settings.data, longest={"outline": 4})
    roles = make_roles(settings, codec, jnp.bfloat16)
    return codec, roles, jax.eval_shape(lambda: init_role_params(roles, 0))


@pytest.fixture(autouse=True)
def make_init_params_traceable(monkeypatch):
    monkeypatch.setattr(
        "storygen_jax.roles.init_params", lambda init_function, seed: init_function(jax.random.key(seed))
    )


@pytest.mark.parametrize(
    "settings",
    [
        override_settings(GRU, {"loss.keyphrase_weight": 0.5, "loss.coverage_weight": 1}),
        IE_GA,
        LATENT,
        CAUSAL,
        SKELETON,
        FUSION,
    ],
    ids=lambda settings: settings.model.kind,
)
def test_train_steps_lower_for_tpu(settings):
    codec, roles, params = build_abstract_roles(settings)
    examples = encode_stories([StoryRecord(story[0], story[1:]) for story in STORIES], settings.task, codec)
    for stage in get_recipe_spec(settings).make_stages(
        StageInputs(settings, roles, codec, examples, examples)
    ):
        assert can_lower_train_step(stage, params, "muon" if settings is CAUSAL else "adam"), stage.name


def test_packed_train_step_with_scanned_layers_lowers_for_tpu():
    settings = override_settings(MULTITASK, {"model.layers": MIN_SCANNED_LAYERS, "model.dropout": 0.1})
    codec, roles, params = build_abstract_roles(settings)
    objective = make_packed_objective(StageInputs(settings, roles, codec, {}, {}))
    columns = dict.fromkeys(["tokens", "segments"])
    assert can_lower_train_step(Stage("shared", objective, list(params), columns, columns), params, "muon")


def test_lora_on_8b_base_lowers_for_8_devices_within_16_gb_each():
    llama3_8b_config = {
        **{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
    }
    model = import_config(CausalSettings(pretrained="meta-llama/Meta-Llama-3-8B"), llama3_8b_config)
    settings = dataclasses.replace(resolve_settings("pretrained_multitask", {}), model=model)
    codec = dataclasses.replace(make_test_codec(128_261), settings=settings.data)
    roles = make_roles(settings, codec, jnp.bfloat16)
    mesh = AbstractMesh((1, 8), ("replica", "shard"), (AxisType.Auto,) * 2)
    base_params = jax.tree.map_with_path(
        lambda path, shape: shape.update(dtype=jnp.bfloat16) if path[-1].key == "kernel" else shape,
        jax.eval_shape(lambda: init_role_params(roles, 0))["shared"],
    )
    assert 8e9 < sum(shape.size for shape in jax.tree.leaves(base_params)) < 8.1e9
    params = {"shared": init_lora_params(base_params, 16, np.random.default_rng(0))}
    base_params = make_sharded_shapes(base_params, mesh)
    objective = make_packed_objective(StageInputs(settings, roles, codec, {}, {}))
    stage = Stage("shared", objective, ["shared"], {}, {})
    optimizer = make_optimizer(settings.train, lambda _: 0.1)
    steps = CompiledSteps(stage, optimizer, settings.train, mesh, (0, 0), params, base_params)
    state = make_sharded_shapes(jax.eval_shape(steps._init_train_state, params), mesh)
    # One row of 2,048 tokens for each device.
    batch = make_abstract_batch(["tokens", "segments"], (1, 8, 2048), make_batch_sharding(mesh))
    exported = jax.export.export(steps._jit_train, platforms=["tpu"])(
        state, base_params, batch, steps._keys, np.int32(0)
    )
    assert exported.nr_devices == 8

    def compute_backward_function(params, base_params, batch):
        rows = {name: values[0] for name, values in batch.items()}
        return jax.vjp(
            lambda params: (
                objective(ModelVariables(params, base_params), rows, steps._keys[0], True)["loss"].sum
            ),
            params,
        )[1]

    argument_bytes = sum(
        math.prod(shape.sharding.shard_shape(shape.shape)) * shape.dtype.itemsize
        for shape in jax.tree.leaves((state, base_params))
    )
    # The residuals are the stacked base weights and the activations, which are both split eight ways.
    residuals = jax.tree.leaves(jax.eval_shape(compute_backward_function, params, base_params, batch))
    residual_bytes = sum(shape.size * shape.dtype.itemsize for shape in residuals) / 8
    assert argument_bytes < 2.5e9 and argument_bytes + residual_bytes < 7e9


def test_judge_train_step_lowers_for_tpu():
    network = Bert(12, jnp.bfloat16, BertSettings(width=8, heads=2, feed_forward=8, layers=1), 5)
    params = jax.eval_shape(lambda: network.init(jax.random.key(0), jnp.ones((1, 2), int))["params"])
    names = dict.fromkeys(["right", "wrong"])
    assert can_lower_train_step(make_judge_stage(network, True, names, names), {JUDGE: params})


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("causal", "sample"),
        *((n, "beam") for n in ("gru", "two-source", "causal", "incremental", "lstm", "fusion")),
    ],
)
def test_decoding_lowers_for_tpu(name, method):
    codec, roles, params = build_abstract_roles(NETWORKS[name])
    row_sharding = NamedSharding(MESH, PartitionSpec(MESH.axis_names))
    sources = ["prompt"] if name == "causal" else roles["generator"].sources
    batch = make_abstract_batch(sources, (32, 8), row_sharding)
    constraint_names = Constraints._fields if name == "causal" else ()
    constraints = Constraints(**make_abstract_batch(constraint_names, (32, 8), row_sharding))
    copy_source = jax.ShapeDtypeStruct((32, 8), "i4", sharding=row_sharding)
    guidance_tokens = jax.ShapeDtypeStruct((32, 8), "i4", sharding=row_sharding)
    example_seeds = jax.ShapeDtypeStruct((32, 8), "i4", sharding=row_sharding)
    variables = ModelVariables(make_sharded_shapes(params))
    steering = SteeringParams(*np.zeros((3, 12), "f4"), guidance_tokens, np.float32(0))
    search = Engine(Run(None, NETWORKS[name], codec, None), ModelVariables({}))._jit_search
    settings = DecodeSettings(method, samples=2, top_k=5, max_length=6, copy_penalty=1.0)
    arguments = (variables, batch, steering, np.uint32(0), example_seeds, copy_source, constraints)
    assert can_lower_for_tpu(search, "generator", settings, False, *arguments)
