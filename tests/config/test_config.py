import dataclasses
import json
import re
from pathlib import Path

import pytest

from storygen_jax.api.inputs import resolve_settings
from storygen_jax.cli.parser import parse_arguments
from storygen_jax.config.loading import (
    CONFIG_SIZES,
    flatten_mapping,
    list_packaged_configs,
    load_config,
    override_settings,
    to_settings,
)
from storygen_jax.config.model_schema import MODEL_SETTINGS_BY_KIND
from storygen_jax.config.schema import Settings
from storygen_jax.errors import StorygenError


@pytest.mark.parametrize("size", CONFIG_SIZES)
def test_packaged_configs_are_valid_and_distinct(size):
    names = list_packaged_configs()
    assert len({to_settings(load_config(f"{name}:{size}")) for name in names}) == len(names) > 8


def test_config_file_loads_with_default_size_paper(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(
        "import storygen_jax as sg\n"
        "def get_config(size='paper'):\n"
        "    config = sg.load_config(f'direct:{size}')\n"
        "    config.seed = 7\n"
        "    return config\n"
    )
    assert to_settings(load_config(path)) == override_settings(
        to_settings(load_config("direct")), {"seed": 7}
    )
    assert load_config(f"{path}:tiny").model.width == load_config("direct:tiny").model.width < 256


def test_run_json_is_a_config_and_accepts_overrides(tmp_path):
    settings = to_settings(load_config("best_story:tiny"))
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"config": dataclasses.asdict(settings)}))
    assert resolve_settings(path, {"seed": 7}) == override_settings(settings, {"seed": 7})
    for document in ([], {}, {"config": 3}):
        path.write_text(json.dumps(document))
        with pytest.raises(StorygenError, match='has no "config" object'):
            resolve_settings(path, None)


def test_overrides_accept_all_ml_collections_flag_forms():
    flags = (
        "--config.seed=3 --config.train.learning_rate 1e-4 --config.model.tie_embeddings "
        "--noconfig.model.gate_context --config.data.split_contractions=False"
    )
    settings = override_settings(
        Settings(), parse_arguments(f"train --config=direct {flags} --workdir x".split()).overrides
    )
    assert (settings.seed, settings.train.learning_rate) == (3, 1e-4)
    assert (
        settings.model.tie_embeddings
        and not settings.model.gate_context
        and not settings.data.split_contractions
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.batchsize": 4}, "did you mean train.batch_size"),
        ({"train.steps": "many"}, "train.steps must be an integer"),
        ({"train.steps": 2.5}, "train.steps must be an integer"),
        ({"train.batch_size": -1}, "train.batch_size must be at least 0"),
        ({"train.learning_rate": "nan"}, "train.learning_rate must be at least 0"),
        ({"model.heads": 7}, "model.width must be a multiple"),
        ({"joint.estimator": "magic"}, "one of exact, frozen_summarizer, autodiff"),
        ({"loss.coverage_weight": 1}, "need model.kind recurrent"),
        ({"data.cased": True}, "cased needs vocabulary subword"),
        ({"data.cased": True, "data.vocabulary": "subword"}, "data.cased needs model.kind causal"),
    ],
)
def test_invalid_setting_error_names_the_key(overrides, message):
    with pytest.raises(StorygenError, match=message):
        override_settings(Settings(), overrides)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("latnt", "choose a .py file or"),
        ("latent:huge", "unknown size"),
        ("no.py", "config file no.py does not exist"),
    ],
)
def test_invalid_config_name_raises_error(name, message):
    with pytest.raises(StorygenError, match=message):
        load_config(name)


def test_documented_settings_match_schema():
    page = (Path(__file__).parents[2] / "docs" / "configs.md").read_text(encoding="utf-8")
    settings = flatten_mapping(dataclasses.asdict(Settings())).keys() | {
        f"model.{key}" for model in MODEL_SETTINGS_BY_KIND.values() for key in vars(model())
    }
    documented_keys = set(re.findall(r"^\| `([\w.]+)` \|", page.partition("## Settings")[2], re.MULTILINE))
    assert documented_keys == {key for key in settings if not key.startswith(("plan.", "ending."))}
