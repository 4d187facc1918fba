"""Checks whether a run may continue from another: by resuming it, fine-tuning it or reusing its stages."""

from pathlib import Path

from storygen_jax.config.loading import (
    DECODE_SECTIONS,
    RESUME_MUTABLE_KEYS,
    SettingChange,
    diff_mappings,
    diff_settings,
    override_settings,
    require_unchanged_settings,
)
from storygen_jax.config.schema import Settings
from storygen_jax.data.tasks import TASKS
from storygen_jax.errors import require
from storygen_jax.recipes.registry import get_recipe_spec, list_pretraining_stages, make_roles
from storygen_jax.runs.checkpoints import read_latest_checkpoint
from storygen_jax.runs.progress import Progress
from storygen_jax.runs.run import Run
from storygen_jax.training.stage import Stage

_STAGE_DEFINING_KEYS = ("joint.summarizer", "joint.pretrain")
_BASE_MODEL_KEYS = ("model.revision", "model.context_length")
"""Settings that a base model supplies, and that a saved run may lack."""
_ARCHITECTURE_KEYS = (
    "model.",
    "data.vocabulary",
    "data.split_contractions",
    "data.mark_sentences",
    "data.cased",
)


def pin_resumed_revision(settings: Settings, run_directory: Path) -> Settings:
    """Returns `settings` with the base model revision of the run in `run_directory`, unless they set one."""
    model = vars(settings.model)
    if not model.get("pretrained") or model["revision"] or not Run.exists_at(run_directory):
        return settings
    saved_model = vars(Run.open(run_directory).settings.model)
    is_same_model = saved_model.get("pretrained") == model["pretrained"]
    return override_settings(settings, {"model.revision": saved_model["revision"]} if is_same_model else {})


def check_resume(saved: Run, requested: Run) -> None:
    """Raises `StorygenError` unless training can resume `saved` with the settings and data of `requested`."""
    require(
        not saved.metadata.exported,
        f"{saved.path} is an export; fine-tune it into a new directory with --init-from",
    )
    # The best score so far is comparable only with scores of the same decoding settings.
    selection_keys = () if saved.settings.train.select_by == "loss" else DECODE_SECTIONS
    changes = {
        key: change
        for key, change in diff_settings(saved.settings, requested.settings).items()
        if (not key.startswith(RESUME_MUTABLE_KEYS) or key.startswith(selection_keys))
        and (change.old or key not in _BASE_MODEL_KEYS)
    }
    # Until the joint stage starts, its settings may change, so that one pre-training serves many variants.
    joint_keys = [key for key in changes if key.startswith("joint.") and key not in _STAGE_DEFINING_KEYS]
    if joint_keys and not _has_started_joint_stage(saved, _read_progress(saved)):
        changes = {key: change for key, change in changes.items() if key not in joint_keys}
    metadata_changes = diff_mappings(vars(saved.metadata), vars(requested.metadata))
    changes |= {f"data {key}": change for key, change in metadata_changes.items()}
    message = f"{saved.path} holds a different run; choose a new directory, or revert"
    require_unchanged_settings(changes, message)
    require(_has_same_vocabulary(saved, requested), f"{message}: the same stories now give other tokens")


def check_parent(parent: Run, settings: Settings, name: str) -> None:
    """Raises `StorygenError` unless `settings` can fine-tune `parent`, which errors call `name`."""
    require(
        parent.settings.task in TASKS[settings.task].parent_tasks,
        f"a model of task {settings.task} cannot start from a model of task {parent.settings.task}",
    )

    require(
        parent.settings.data.cased or not get_recipe_spec(settings).needs_cased_text,
        f"{name} reads lower-case text, so recipe {settings.recipe} cannot fine-tune it; "
        "use the config that it was built with",
    )

    def changes_params(key: str, change: SettingChange) -> bool:
        if key == "recipe":
            # Only a causal network has the same parameters under every recipe.
            return settings.model.kind != "causal"
        adds_keyphrase_prompt = key == "model.keyphrases" and change == SettingChange("none", "prompt")
        return key.startswith(_ARCHITECTURE_KEYS) and key != "model.dropout" and not adds_keyphrase_prompt

    changes = diff_settings(parent.settings, settings)
    require_unchanged_settings(
        {key: change for key, change in changes.items() if changes_params(key, change)},
        f"--init-from needs the config that {name} was built with",
    )


def find_reusable_stages(source_run: Run, run: Run, stages: list[Stage]) -> list[str]:
    """Returns the names of the leading `stages` of `run` that `source_run` has trained in the same way."""
    name = source_run.path.name
    changes = {
        key: change
        for key, change in diff_settings(source_run.settings, run.settings).items()
        if not key.startswith((*RESUME_MUTABLE_KEYS, "joint.", "recipe"))
    }
    if source_run.metadata.hash != run.metadata.hash:
        changes["stories"] = SettingChange(source_run.metadata.hash, run.metadata.hash)
    message = f"--reuse-from needs the settings and stories of {name}"
    require_unchanged_settings(changes, message)
    require(_has_same_vocabulary(source_run, run), f"{message}: the vocabulary differs")
    progress = _read_progress(source_run)
    require(
        not _has_started_joint_stage(source_run, progress),
        f"the joint stage has changed {name}; reuse a run with --config.joint.length_factor=0",
    )
    finished_count = progress.stage + (progress.ended or progress.timed_out)
    finished_stages = list_pretraining_stages(source_run.settings)[:finished_count]
    source_roles = make_roles(source_run.settings, run.codec)
    roles = make_roles(run.settings, run.codec)
    stage_names = []
    for stage in stages[:-1]:
        if stage.name not in finished_stages or stage.name not in roles:
            break
        if source_roles.get(stage.name) != roles[stage.name]:
            break
        stage_names.append(stage.name)
    require(stage_names, f"{name} has finished no stage that this config begins with")
    return stage_names


def _read_progress(run: Run) -> Progress:
    return Progress(**read_latest_checkpoint(run.path, ["best"])[1])


def _has_started_joint_stage(run: Run, progress: Progress) -> bool:
    return progress.stage >= len(list_pretraining_stages(run.settings))


def _has_same_vocabulary(run: Run, other_run: Run) -> bool:
    return run.codec.vocabulary.to_json() == other_run.codec.vocabulary.to_json()
