"""The types in which a recipe is declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from storygen_jax.config.schema import Settings, Task
from storygen_jax.data.ragged import Examples
from storygen_jax.roles import Role, RoleSpec
from storygen_jax.text.codec import Codec
from storygen_jax.training.stage import Stage

type PipelineName = Literal["outline", "ending", "sentence", "multitask_story", "multitask_ending"]
"""A key of `inference.pipelines.PIPELINES`, which a lower layer cannot import."""


@dataclass(frozen=True)
class StageInputs:
    """What the stages of a recipe are built from.

    Attributes:
        settings: The run's settings.
        roles: The recipe's roles, by name.
        codec: The codec, with the statistics of the training split.
        train: Training examples.
        validation: Validation examples.
        compressions: Sentences with their compression tags, for a recipe that uses them.
    """

    settings: Settings
    roles: Mapping[str, Role]
    codec: Codec
    train: Examples
    validation: Examples
    compressions: Examples | None = None


@dataclass(frozen=True)
class RecipeSpec:
    """Everything that distinguishes one system from the others.

    Attributes:
        name: The value of the `recipe` setting.
        task: The task whose data it trains on.
        model_kinds: The values of `model.kind` that can play its roles.
        get_role_specs: Returns the roles in training order. The "generator" produces the task's target.
        make_stages: Returns the training stages; None for a classifier, which has its own job builder.
        pipelines: How the roles are chained at inference, for each task that the model performs.
        validate_settings: Raises `StorygenError` for settings that the recipe cannot use.
        uses_compressions: Whether it accepts `--compressions`.
        needs_cased_text: Whether it requires `data.cased`.
    """

    name: str
    task: Task
    model_kinds: tuple[str, ...]
    get_role_specs: Callable[[Settings], dict[str, RoleSpec]]
    make_stages: Callable[[StageInputs], list[Stage]] | None
    pipelines: tuple[PipelineName, ...]
    validate_settings: Callable[[Settings], None] = lambda settings: None
    uses_compressions: bool = False
    needs_cased_text: bool = False
