"""The inputs and the result of building a training job."""

from dataclasses import dataclass, field

from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Settings
from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.errors import require
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.run import Run
from storygen_jax.training.stage import Stage


@dataclass(frozen=True)
class Job:
    """Everything that the training loop needs.

    Attributes:
        run: The run to write.
        stages: All stages of the recipe.
        variables: The initial parameters, and any frozen base model.
        report: Human-readable summary lines.
        fingerprints: The stories of this run and of the models that it starts from.
    """

    run: Run
    stages: list[Stage]
    variables: ModelVariables
    report: list[str]
    fingerprints: StoryFingerprints = field(default_factory=StoryFingerprints)


@dataclass(frozen=True)
class TrainingResources:
    """The models and files, besides stories, that training may read. `api.train.train` documents each."""

    init_from: PathLike | None = None
    base: PathLike | None = None
    reuse_from: PathLike | None = None
    word_vectors: PathLike | None = None
    triples: PathLike | None = None
    compressions: PathLike | None = None
    judge: PathLike | None = None
    baseline: PathLike | None = None

    def validate_against(self, settings: Settings) -> None:
        """Raises `StorygenError` if `settings` cannot use a given resource, or needs a missing one."""
        recipe = get_recipe_spec(settings)
        flags = {name: f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value}
        require(not flags or recipe.make_stages, f"the {recipe.name} takes no {' or '.join(flags.values())}")
        initializers = [flags[name] for name in ("init_from", "reuse_from", "word_vectors") if name in flags]
        require(
            len(initializers) < 2, f"{' and '.join(initializers)} each set the initial weights; choose one"
        )
        require(not self.triples or settings.data.graph != "none", "--triples needs a config such as ie_ga")
        require(not (self.triples and self.init_from), "--init-from keeps its model's graph; drop --triples")
        require(
            self.triples or self.init_from or settings.data.graph != "file",
            "this config needs ConceptNet: give --triples FILE, or try it with --config.data.graph=sample",
        )
        require(not self.compressions or recipe.uses_compressions, "--compressions needs recipe skeleton")
        require(
            not self.judge or recipe.pipelines == ("ending",), "--judge needs a config that writes endings"
        )
        require(not self.base or getattr(settings.model, "pretrained", ""), "--base needs model.pretrained")
        require(not self.baseline or self.judge, "--baseline needs --judge")
        if (metric := settings.train.select_by) != "loss":
            require(recipe.pipelines, f"train.select_by={metric} needs a config that generates text")
            require(
                not self.judge, f"train.select_by={metric} and --judge each select checkpoints; choose one"
            )
