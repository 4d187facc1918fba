"""Format 1 compatibility of every model kind.

The files in `formats/1/kinds` were written by commit c1cb627 and are never regenerated. A failure means
that existing checkpoints no longer load, decode or resume as they did.

- `trees.json`: per test case, the config, the parameter shapes by path, and the optimizer-state paths.
- `runs.tar.xz`: one run per kind, trained on `stories.csv` for at most 2 steps a stage. The `causal` run is
  `formats/1/run`. `recurrent` and `bert` use weight averaging, and `bert` uses Muon. `transformer` was
  interrupted in the second of its three stages.
- `outputs.json`: per run, the generated text, a score, and the losses logged after resuming.
"""

import json
import tarfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

import storygen_jax as sg
from storygen_jax.config.loading import to_settings
from storygen_jax.layers.adapters import init_lora_params
from storygen_jax.networks.bert import Bert
from storygen_jax.recipes.registry import make_roles
from storygen_jax.roles import init_role_params
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary
from storygen_jax.training.optimizers import make_optimizer

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats" / "1" / "kinds"
STORIES_PATH = FIXTURE_DIRECTORY.parent / "stories.csv"
EXPECTED_TREES = json.loads((FIXTURE_DIRECTORY / "trees.json").read_text())
EXPECTED_OUTPUTS = json.loads((FIXTURE_DIRECTORY / "outputs.json").read_text())

CONTEXT, ENDING = "Tom had a cat. It ran away. He searched the garden. Night fell.", "She came home hungry."
GREEDY = {"beam_size": 1, "max_length": 16}


def init_abstract_params(settings):
    """Returns the parameters that a checkpoint holds for `settings`, as shapes and dtypes."""
    vocabulary = WordVocabulary(list("abcdefghijklm"))
    if settings.model.kind == "bert":
        network = Bert(vocabulary.size, jnp.float32, settings.model, 3)
        return {"judge": jax.eval_shape(network.init, jax.random.key(0), jnp.ones((1, 2), int))["params"]}
    roles = make_roles(settings, Codec(settings.data, vocabulary, Casing(), graph=((8, 0, 9), (9, 1, 10))))
    # JAX 0.11 rejects `compiler_options` on a `jax.jit` that is nested in another trace.
    with mock.patch("jax.jit", lambda function, **options: function):
        params = jax.eval_shape(lambda: init_role_params(roles, 0))
    if rank := getattr(settings.model, "adapter_rank", 0):
        base_params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params["shared"])
        return {"shared": init_lora_params(base_params, rank, np.random.default_rng(0))}
    return params


def describe_leaves(tree):
    """Maps each path to a string such as `float32[8,4]`, or to `empty` for a node with no arrays.

    Orbax stores empty nodes too, so their paths are part of the format.
    """
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node) and not len(node))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): (
            f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]" if hasattr(leaf, "shape") else "empty"
        )
        for path, leaf in leaves
    }


def expand_optimizer_paths(optimizer_entries, param_shapes):
    """Expands the compact `optimizer` entry of `trees.json` to the form of `describe_leaves`.

    A path that ends in `/*` stands for one leaf per parameter. Its value is `all`, `none`, `kernels`
    or `non-kernels`: the parameters whose leaves are arrays. The other leaves are empty nodes.
    """
    leaves = {}
    for path, value in optimizer_entries.items():
        if not path.endswith("/*"):
            leaves[path] = value
            continue
        for param_path, shape in param_shapes.items():
            group = "kernels" if param_path.endswith("/kernel") else "non-kernels"
            leaves[path.removesuffix("*") + param_path] = shape if value in ("all", group) else "empty"
    return leaves


@pytest.mark.parametrize("case", EXPECTED_TREES["cases"])
def test_parameter_and_optimizer_state_trees_match_format_1(case):
    config, expected_shapes = EXPECTED_TREES["cases"][case]["config"], EXPECTED_TREES["cases"][case]["params"]
    params = init_abstract_params(to_settings(config))
    assert describe_leaves(params) == expected_shapes

    for optimizer_case in EXPECTED_TREES["optimizers"]:
        train_settings = to_settings(config | optimizer_case["config"]).train
        state = jax.eval_shape(make_optimizer(train_settings, lambda step: 1e-3).init, params)
        assert describe_leaves(state) == expand_optimizer_paths(optimizer_case["optimizer"], expected_shapes)


def extract_run(kind, output_directory):
    with tarfile.open(FIXTURE_DIRECTORY / "runs.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(f"./{kind}/")]
        archive.extractall(output_directory, members, filter="data")
    return output_directory / kind


def compute_outputs(kind, run_directory):
    """Returns the run's greedy text and its score for a fixed input, keyed as in `outputs.json`."""
    if kind == "bert":
        return {"score": float(sg.Judge(run_directory).logits([CONTEXT], [ENDING])[0])}
    model = sg.load(run_directory)
    if model.task == "ending":
        score = model.score(CONTEXT, ENDING)
        return {"text": model.end(CONTEXT, **GREEDY).text, "score": score.log_probability}
    story = model.write("Lost Cat", **GREEDY, **({} if kind == "convolutional" else {"plan": GREEDY}))
    outline = "The race started." if kind == "transformer" else None
    score = model.score("Big Race", "Ana fell once.", outline=outline)
    return {"outline": story.outline, "text": story.text, "score": score.log_probability}


def read_losses(run_directory):
    """Omits the validation at the start of a stage, which `outputs.json` does not record."""
    rows = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [[row["step"], row["stage"], row["loss"]] for row in rows if not row.get("starts_stage")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPECTED_OUTPUTS)
def test_format_1_run_generates_scores_and_resumes_as_recorded(kind, tmp_path):
    run_directory, expected = extract_run(kind, tmp_path), dict(EXPECTED_OUTPUTS[kind])
    expected_losses = expected.pop("resumed_losses")
    expected["score"] = pytest.approx(expected["score"], rel=1e-4, abs=1e-5)
    assert compute_outputs(kind, run_directory) == expected

    # The validation loss after an update depends on the restored optimizer state and weight average.
    saved_losses = read_losses(run_directory)
    config = json.loads((run_directory / "run.json").read_text())["config"]
    sg.train(
        ConfigDict(config), run_directory, STORIES_PATH, validation=STORIES_PATH, overrides={"train.steps": 3}
    )
    assert read_losses(run_directory) == saved_losses + [
        [step, stage, pytest.approx(loss, rel=1e-4)] for step, stage, loss in expected_losses
    ]
