"""The registry of recipes. All other code reads what differs between recipes from a `RecipeSpec`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike

from storygen_jax.config.schema import Settings
from storygen_jax.data.tasks import TASKS
from storygen_jax.errors import require
from storygen_jax.recipes.joint import make_latent_stages, validate_latent_settings
from storygen_jax.recipes.likelihood import make_likelihood_stages
from storygen_jax.recipes.multitask import MULTITASK_ROLES, make_multitask_stages, validate_multitask_settings
from storygen_jax.recipes.skeleton import make_skeleton_stages, validate_skeleton_settings
from storygen_jax.recipes.spec import RecipeSpec
from storygen_jax.roles import Role, RoleSpec, build_role, get_params_key
from storygen_jax.text.codec import Codec

TRAINING_ONLY_ROLES = ("extractor",)
"""Roles whose parameters inference and exports omit."""

_ENCODER_DECODER_KINDS = ("transformer", "lstm", "convolutional")
_STORY_KINDS = (*_ENCODER_DECODER_KINDS, "causal")
_PLANNER = RoleSpec(("title",), "outline")
_GENERATOR = RoleSpec(("title", "outline"), "story")
_DIRECT_GENERATOR = RoleSpec(("title",), "story")


def _declare_roles(**role_specs: RoleSpec) -> Callable[[Settings], dict[str, RoleSpec]]:
    """Returns a `get_role_specs` function for roles that do not depend on the settings."""
    return lambda settings: role_specs


def _get_ending_roles(settings: Settings) -> dict[str, RoleSpec]:
    sources = ["context"]
    if settings.model.kind == "recurrent":
        sources.append("keyphrase_scores")
    if getattr(settings.model, "keyphrases", "none") == "prompt":
        sources.append("keyphrases")
    return {"generator": RoleSpec(tuple(sources), "ending")}


def _get_latent_roles(settings: Settings) -> dict[str, RoleSpec]:
    roles = {"planner": _PLANNER, "generator": _GENERATOR}
    if settings.joint.summarizer == "learned":
        roles["summarizer"] = RoleSpec(("story", "title"), "outline")
    return roles


RECIPES = (
    RecipeSpec(
        name="single",
        task="ending",
        model_kinds=("recurrent", "incremental", *_STORY_KINDS),
        get_role_specs=_get_ending_roles,
        make_stages=make_likelihood_stages,
        pipelines=("ending",),
    ),
    RecipeSpec(
        name="judge",
        task="ending",
        model_kinds=("bert",),
        get_role_specs=_declare_roles(),
        make_stages=None,
        pipelines=(),
    ),
    RecipeSpec(
        name="single",
        task="story",
        model_kinds=_STORY_KINDS,
        get_role_specs=_declare_roles(generator=_DIRECT_GENERATOR),
        make_stages=make_likelihood_stages,
        pipelines=("outline",),
    ),
    RecipeSpec(
        name="separate",
        task="story",
        model_kinds=_ENCODER_DECODER_KINDS,
        get_role_specs=_declare_roles(planner=_PLANNER, generator=RoleSpec(("outline",), "story")),
        make_stages=make_likelihood_stages,
        pipelines=("outline",),
    ),
    RecipeSpec(
        name="planned",
        task="story",
        model_kinds=_STORY_KINDS,
        get_role_specs=_declare_roles(planner=_PLANNER, generator=_GENERATOR),
        make_stages=make_likelihood_stages,
        pipelines=("outline",),
    ),
    RecipeSpec(
        name="latent",
        task="story",
        model_kinds=_STORY_KINDS,
        get_role_specs=_get_latent_roles,
        make_stages=make_latent_stages,
        pipelines=("outline",),
        validate_settings=validate_latent_settings,
    ),
    RecipeSpec(
        name="skeleton",
        task="story",
        model_kinds=("lstm",),
        get_role_specs=_declare_roles(
            extractor=RoleSpec(("sentence",), "tags"),
            planner=RoleSpec(("history",), "outline"),
            generator=RoleSpec(("outline",), "sentence"),
        ),
        make_stages=make_skeleton_stages,
        pipelines=("sentence",),
        validate_settings=validate_skeleton_settings,
        uses_compressions=True,
    ),
    RecipeSpec(
        name="fusion",
        task="story",
        model_kinds=("convolutional",),
        get_role_specs=_declare_roles(
            first=_DIRECT_GENERATOR, generator=RoleSpec(("title",), "story", shared_submodules=("first",))
        ),
        make_stages=make_likelihood_stages,
        pipelines=("outline",),
    ),
    RecipeSpec(
        name="multitask",
        task="story",
        model_kinds=("causal",),
        get_role_specs=_declare_roles(**MULTITASK_ROLES),
        make_stages=make_multitask_stages,
        pipelines=("multitask_story", "multitask_ending"),
        validate_settings=validate_multitask_settings,
        needs_cased_text=True,
    ),
)


def get_recipe_spec(settings: Settings) -> RecipeSpec:
    """Returns the spec that `settings` selects, after checking that the recipe can use those settings."""
    specs_by_task = {spec.task: spec for spec in RECIPES if spec.name == settings.recipe}
    names = ", ".join(dict.fromkeys(spec.name for spec in RECIPES))
    require(specs_by_task, f"recipe must be one of {names}, not {settings.recipe!r}")
    require(
        settings.task in specs_by_task, f"recipe {settings.recipe} needs task {' or '.join(specs_by_task)}"
    )
    spec = specs_by_task[settings.task]
    require(
        settings.model.kind in spec.model_kinds,
        f"task {spec.task} with recipe {spec.name} needs "
        f"model.kind {' or '.join(spec.model_kinds)}, not {settings.model.kind}",
    )
    require(
        "keyphrases" in TASKS[spec.task].derived_columns
        or getattr(settings.model, "keyphrases", "none") == "none",
        "model.keyphrases needs task ending",
    )
    spec.validate_settings(settings)
    return spec


def make_roles(settings: Settings, codec: Codec, dtype: DTypeLike = jnp.float32) -> dict[str, Role]:
    """Builds the roles of a recipe.

    Args:
        settings: Selects the recipe and the network.
        codec: Supplies the vocabulary size and the knowledge graph.
        dtype: Precision of the matrix products.

    Returns:
        The roles by name, in training order.
    """
    role_specs = get_recipe_spec(settings).get_role_specs(settings)
    return {name: build_role(name, spec, settings.model, codec, dtype) for name, spec in role_specs.items()}


def list_pretraining_stages(settings: Settings) -> list[str]:
    """Returns the names of the stages before any joint stage of `settings`: one for each network."""
    role_names = get_recipe_spec(settings).get_role_specs(settings) if settings.joint.pretrain else {}
    return list(dict.fromkeys(get_params_key(name, settings.model) for name in role_names))
