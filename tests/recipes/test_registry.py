"""Tests the lookup and validation of recipe specs."""

import pytest
from fixtures import CAUSAL, GRU, SKELETON

from storygen_jax.config.loading import (
    CONFIG_SIZES,
    list_packaged_configs,
    load_config,
    override_settings,
    to_settings,
)
from storygen_jax.config.schema import Settings
from storygen_jax.errors import StorygenError
from storygen_jax.inference.pipelines import PIPELINES
from storygen_jax.recipes.registry import get_recipe_spec


@pytest.mark.parametrize("size", CONFIG_SIZES)
def test_every_packaged_config_resolves_to_recipe_spec(size):
    for name in list_packaged_configs():
        settings = to_settings(load_config(f"{name}:{size}"))
        spec = get_recipe_spec(settings)
        assert (spec.name, spec.task) == (settings.recipe, settings.task), name
        tasks = [PIPELINES[pipeline].task for pipeline in spec.pipelines]
        expected_tasks = {"judge": [], "multitask": ["story", "ending"]}.get(spec.name, [settings.task])
        assert tasks == expected_tasks, name


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        (Settings(), {"recipe": "latent", "task": "ending"}, "needs task story"),
        (Settings(), {"recipe": "latnt"}, "recipe must be one of single, .* not 'latnt'"),
        (GRU, {"task": "story"}, "needs model.kind .* not recurrent"),
        (SKELETON, {"data.mark_sentences": False}, "needs data.mark_sentences"),
        (CAUSAL, {"joint.estimator": "frozen_summarizer"}, "cannot be frozen_summarizer"),
        (CAUSAL, {"recipe": "multitask"}, "needs data.cased, data.mark_sentences and data.outline none"),
    ],
)
def test_settings_that_recipe_cannot_use_are_rejected(settings, overrides, message):
    invalid_settings = override_settings(settings, overrides)
    with pytest.raises(StorygenError, match=message):
        get_recipe_spec(invalid_settings)
