"""Checkpoint selection by a judge's win rate."""

import dataclasses

from storygen_jax.common_types import PathLike
from storygen_jax.data.item_reader import ItemReader
from storygen_jax.data.outputs import read_baseline
from storygen_jax.data.prepare import DataFiles, remove_overlong_stories
from storygen_jax.data.tasks import TASKS, get_sources_and_references
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.judge import Judge
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.runs.run import Run
from storygen_jax.storage import compute_sha256
from storygen_jax.training.stage import Stage


def add_win_rate_selection(
    stage: Stage, run: Run, files: DataFiles, judge_path: PathLike, baseline: PathLike | None
) -> tuple[Stage, str]:
    """Makes a stage select its best checkpoint by validation win rate (WriterForcing 5.3).

    Args:
        stage: Stage that trains the generator.
        run: Run that provides the settings and the codec.
        files: Data files that provide the validation split.
        judge_path: Run or export directory of the judge.
        baseline: File of validation endings to compare against. Defaults to the references.

    Returns:
        The updated stage, and a hash of the judge and the baseline endings.
    """
    judge = Judge(judge_path)
    settings = run.settings
    codec = run.codec
    splits = remove_overlong_stories(files.load_splits("ending", settings.data), "ending", codec)
    entries = splits.get_entries("validation")
    scored_entries = entries[: settings.train.validation_stories or None]
    stories = [entry.story for entry in scored_entries]
    contexts, references = get_sources_and_references(stories, "ending")
    baseline_endings = references
    if baseline:
        reader = ItemReader(files.encoding, files.columns)
        baseline_endings = read_baseline(reader, baseline, "ending", [scored_entries, entries])
    examples = [TASKS["ending"].encode_input(codec, context) for context in contexts]
    engine = Engine(run, ModelVariables({}))

    def measure_win_rate(variables: ModelVariables) -> dict[str, float]:
        engine.set_variables(variables)
        generated = engine.generate_tokens("generator", examples, settings.decode, 1, 0)
        endings = [codec.decode(hypotheses[0]) for hypotheses in generated]
        return {"win_rate": judge.win_rate(contexts, endings, baseline_endings)["win_rate"]}

    selection_hash = compute_sha256((judge.fingerprint, baseline_endings), repr)
    return dataclasses.replace(
        stage, compute_extra_metrics=measure_win_rate, metric_to_maximize="win_rate"
    ), selection_hash
