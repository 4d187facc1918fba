"""Builds the tables of WriterForcing (Gupta et al. 2019), with its published scores."""

import operator

import numpy as np

from storygen_jax.data.readers import read_stories
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.data.tasks import get_sources_and_references
from storygen_jax.experiments.ratings import RatingItem, collect_ratings, compute_krippendorff_alpha
from storygen_jax.experiments.report import Cell, NumericCell, Table
from storygen_jax.experiments.runner import EXAMPLE_STORY_COUNT, Experiment
from storygen_jax.experiments.scores import ExperimentScorer

SYSTEMS = {
    "Seq2Seq": (Experiment("seq2seq"), (0.039, 0.165, 0.335), 49.8),
    "IE + GA": (Experiment("ie_ga"), (0.026, 0.130, 0.263), None),
    "Seq2Seq + ITF": (Experiment("seq2seq_itf"), (0.063, 0.281, 0.517), 54.1),
    "Keyphrase Add + ITF": (Experiment("keyphrase_add_itf"), (0.065, 0.289, 0.539), 52.9),
    "Context Concat + ITF": (Experiment("context_concat_itf"), (0.065, 0.294, 0.558), 55.8),
    "Coverage Loss + ITF": (Experiment("coverage_itf"), (0.066, 0.315, 0.590), 54.7),
    "Keyphrase Loss": (Experiment("keyphrase_loss"), (0.055, 0.243, 0.443), 53.4),
    "Keyphrase Loss + ITF": (Experiment("keyphrase_loss_itf"), (0.068, 0.318, 0.588), 55.9),
}
"""Per row: the experiment, its published DIST-1 to DIST-3, and win rate against IE + GA."""
KEYPHRASE_VARIANTS = {
    "1": (Experiment("coverage_itf", keyphrase_count=1), (0.069, 0.309, 0.569), 53.3),
    "3": (Experiment("coverage_itf", keyphrase_count=3), (0.067, 0.305, 0.569), 55.2),
    "5": SYSTEMS["Coverage Loss + ITF"],
    "7": (Experiment("coverage_itf", keyphrase_count=7), (0.072, 0.315, 0.575), 53.9),
    "all": (Experiment("coverage_itf", keyphrase_count=0), (0.072, 0.307, 0.558), 51.8),
}
EXAMPLE_SYSTEMS = {name: SYSTEMS[name][0] for name in ("Seq2Seq", "IE + GA", "Keyphrase Loss + ITF")}
BASELINE_EXPERIMENT = EXAMPLE_SYSTEMS["IE + GA"]
BEST_EXPERIMENT = EXAMPLE_SYSTEMS["Keyphrase Loss + ITF"]
SYSTEM_EXPERIMENTS = [experiment for experiment, *_ in SYSTEMS.values()]
KEYPHRASE_EXPERIMENTS = [experiment for experiment, *_ in KEYPHRASE_VARIANTS.values()]
RATED_CONTEXT_COUNT = 50

DIST_COLUMNS = ("DIST-1", "DIST-2", "DIST-3")
DIST_NOTE = "The paper's DIST counts lemmas, this one words. DIST falls as the number of test items grows."
WIN_RATE_NOTE = "Wins are the percentage of endings that the judge prefers to IE + GA's, with a 95% margin."


def build_diversity_table(scorer: ExperimentScorer) -> Table:
    """Builds Table 3 from `scorer`: each system's DIST-n and BLEU-2."""
    rows = [
        [
            name,
            *_make_dist_cells(scorer, experiment, published_dist),
            NumericCell(scorer.compute_text_metrics(experiment).get("bleu2")),
            scorer.format_training_status(experiment),
        ]
        for name, (experiment, published_dist, _) in SYSTEMS.items()
    ]
    header = ["system", *DIST_COLUMNS, "BLEU-2", "training"]
    notes = [DIST_NOTE, *scorer.format_setup_notes(SYSTEM_EXPERIMENTS)]
    return Table("WriterForcing, Table 3: diversity", header, rows, notes)


def build_win_rate_table(scorer: ExperimentScorer) -> Table:
    """Builds Table 4 from `scorer`: each system's win rate against IE + GA."""
    rows = [
        [
            name,
            *_make_win_rate_cells(scorer, experiment, published_win_rate),
            scorer.format_training_status(experiment),
        ]
        for name, (experiment, _, published_win_rate) in SYSTEMS.items()
        if experiment != BASELINE_EXPERIMENT
    ]
    header = ["system", "wins", "margin", "training"]
    notes = [WIN_RATE_NOTE, scorer.format_judge_note(), *scorer.format_setup_notes(SYSTEM_EXPERIMENTS)]
    return Table("WriterForcing, Table 4: Story-Cloze wins", header, rows, notes)


def build_keyphrase_count_table(scorer: ExperimentScorer) -> Table:
    """Builds Table 5 from `scorer`: DIST-n and win rate by the number of keyphrases."""
    rows = [
        [
            name,
            *_make_dist_cells(scorer, experiment, published_dist),
            *_make_win_rate_cells(scorer, experiment, published_win_rate),
            scorer.format_training_status(experiment),
        ]
        for name, (experiment, published_dist, published_win_rate) in KEYPHRASE_VARIANTS.items()
    ]
    header = ["keyphrases", *DIST_COLUMNS, "wins", "margin", "training"]
    notes = [
        DIST_NOTE,
        WIN_RATE_NOTE,
        scorer.format_judge_note(),
        *scorer.format_setup_notes(KEYPHRASE_EXPERIMENTS),
    ]
    return Table("WriterForcing, Table 5: number of keyphrases", header, rows, notes)


def build_example_ending_table(scorer: ExperimentScorer) -> Table:
    """Builds Table 6 from `scorer`: three systems' endings for the sample stories."""
    contexts, references = get_sources_and_references(
        read_stories(SAMPLE_STORIES).stories[:EXAMPLE_STORY_COUNT], "ending"
    )
    system_endings = [
        (scorer.load_outputs(experiment) or {}).get("shown", ["not run"] * len(contexts))
        for experiment in EXAMPLE_SYSTEMS.values()
    ]
    return Table(
        "WriterForcing, Table 6: endings of sample stories",
        ["context", *EXAMPLE_SYSTEMS, "reference"],
        list(zip(contexts, *system_endings, references, strict=True)),
        scorer.format_setup_notes(EXAMPLE_SYSTEMS.values()),
    )


def build_human_preference_table(scorer: ExperimentScorer) -> Table:
    """Builds Section 5.6's results from the rating sheets, which it first writes from `scorer` if missing."""
    directory = scorer.runner.directory / "ratings" / "writerforcing"
    system_names = {BEST_EXPERIMENT: "Keyphrase Loss + ITF", BASELINE_EXPERIMENT: "IE + GA"}
    ratings = []
    if system_outputs := scorer.load_aligned_outputs(list(system_names)):
        outputs_by_system = dict(zip(system_names.values(), system_outputs, strict=True))
        rng = np.random.default_rng(0)
        contexts = outputs_by_system["IE + GA"]["sources"]
        items = []
        for index in rng.permutation(len(contexts))[:RATED_CONTEXT_COUNT]:
            systems = rng.permutation(list(outputs_by_system)).tolist()
            ending_a, ending_b = (outputs_by_system[system]["outputs"][index] for system in systems)
            texts = {"context": contexts[index], "ending A": ending_a, "ending B": ending_b}
            items.append(RatingItem(texts, systems))
        answer_values = {"a": 0, "b": 1, "tie": 2}
        ratings = collect_ratings(directory, items, ["choice"], answer_values, scorer.runner.encoding)
    # Agreement is computed on system names, so that a shared position bias does not inflate it.
    choices = [rating._replace(answer=[*rating.systems, "tie"][rating.answer]) for rating in ratings]
    rows: list[list[Cell]] = []
    for name in (*system_names.values(), "tie"):
        percent = 100 * sum(choice.answer == name for choice in choices) / len(choices) if choices else None
        rows.append([name, NumericCell(percent, decimal_places=1)])
    rows.append(["Krippendorff's alpha", NumericCell(compute_krippendorff_alpha(choices, operator.ne))])
    instructions = (
        f"{len(choices)} choices. In ratings/writerforcing/sheets, type A, B or tie for the ending that is "
        "the more relevant, interesting and fluent."
    )
    notes = [instructions, *scorer.format_setup_notes(system_names)]
    return Table("WriterForcing: human choices", ["choice", "percent"], rows, notes)


def _make_dist_cells(
    scorer: ExperimentScorer, experiment: Experiment, published: tuple[float, ...]
) -> list[Cell]:
    """Returns the cells for DIST-1 to DIST-3."""
    return [
        NumericCell(scorer.compute_text_metrics(experiment).get(f"dist{order}"), value, decimal_places=3)
        for order, value in enumerate(published, 1)
    ]


def _make_win_rate_cells(
    scorer: ExperimentScorer, experiment: Experiment, published: float | None
) -> list[Cell]:
    """Returns the cells for the win rate against IE + GA and for its margin of error."""
    result = scorer.compute_win_rate(experiment, BASELINE_EXPERIMENT)
    return [
        NumericCell(result.get("win_rate"), published, decimal_places=1),
        NumericCell(result.get("margin"), decimal_places=1),
    ]


TARGETS = {
    "table3": (build_diversity_table, SYSTEM_EXPERIMENTS),
    "table4": (build_win_rate_table, SYSTEM_EXPERIMENTS),
    "table5": (build_keyphrase_count_table, [*KEYPHRASE_EXPERIMENTS, BASELINE_EXPERIMENT]),
    "table6": (build_example_ending_table, list(EXAMPLE_SYSTEMS.values())),
    "human": (build_human_preference_table, [BEST_EXPERIMENT, BASELINE_EXPERIMENT]),
}
"""Per target: its table builder and the experiments that it requires."""
