"""Builds the tables and figures of Explainable Plots (Chen et al. 2019), with its published scores."""

import functools
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean

import numpy as np

from storygen_jax.data.readers import read_stories
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.experiments.ratings import RatingItem, collect_ratings, compute_krippendorff_alpha
from storygen_jax.experiments.report import Cell, NumericCell, Table
from storygen_jax.experiments.runner import EXAMPLE_TITLE, Corpus, Experiment
from storygen_jax.experiments.scores import ExperimentScorer

METRIC_LABELS = {"bleu4": "BLEU-4", "meteor": "METEOR", "rouge_l": "ROUGE-L", "perplexity": "perplexity"}
PUBLISHED_SCORES: dict[Corpus, dict[str, tuple[float, ...]]] = {
    "rocstories": {
        "DIRECT": (3.01, 9.95, 22.09, 14.83),
        "SKELETON": (1.45, 7.43, 19.82, 29.17),
        "HIERARCHICAL": (2.09, 9.65, 20.66, 25.79),
        "SEPARATE": (2.55, 9.44, 21.47, 31.30),
        "PLANNED": (2.87, 9.98, 22.30, 28.67),
        "LATENT": (3.70, 10.61, 23.06, 12.33),
        "without the planner": (3.01, 9.95, 22.09, 14.83),
        "without the summarizer": (2.90, 9.83, 21.97),
        "without pre-training": (3.39, 10.32, 22.49),
        "VI": (3.41, 10.23, 21.47),
    },
    "vist": {
        "DIRECT": (2.88, 8.27, 20.59, 38.72),
        "SKELETON": (0.96, 5.82, 18.20, 46.53),
        "HIERARCHICAL": (2.55, 9.34, 21.10, 38.05),
        "SEPARATE": (2.75, 8.04, 20.40, 58.54),
        "PLANNED": (2.61, 9.63, 20.79, 40.43),
        "LATENT": (3.35, 10.03, 21.76, 36.34),
    },
}
"""Per corpus and row label: the published values, in the order of `METRIC_LABELS`."""
SYSTEMS = {label: label.lower() for label in PUBLISHED_SCORES["vist"]}
ABLATION_SYSTEMS = {
    "LATENT": "latent",
    "without the planner": "direct",
    "without the summarizer": "latent_no_summarizer",
    "without pre-training": "latent_no_pretraining",
}
VARIATIONAL_SYSTEMS = {"VI": "latent_vi", "LATENT": "latent"}
TITLE_LENGTHS = range(1, 6)
TRAIN_FRACTIONS = (0.1, 0.3, 0.5, 0.8, 1.0)
JOINT_STAGE_EXPERIMENTS = {"before": Experiment("latent", is_pretraining=True), "after": Experiment("latent")}
RATED_TITLE_COUNT = 100
RATING_QUESTIONS = ("fluency", "relevance", "coherence")


def make_experiments(systems: Mapping[str, str], corpus: Corpus = "rocstories") -> list[Experiment]:
    """Returns one experiment on `corpus` per entry of `systems`, which maps row labels to config names."""
    return [Experiment(config, corpus) for config in systems.values()]


def build_comparison_table(
    title: str, systems: Mapping[str, str], corpus: Corpus, scorer: ExperimentScorer
) -> Table:
    """Builds Table 1, 3 or 4. Published scores are omitted for an unofficial VIST split.

    Args:
        title: Table title, without the paper's name.
        systems: Maps row labels to config names.
        corpus: Corpus of all rows.
        scorer: Provides the metrics.
    """
    experiments = make_experiments(systems, corpus)
    rows: list[list[Cell]] = []
    for name, experiment in zip(systems, experiments, strict=True):
        outputs = scorer.load_outputs(experiment) or {}
        measured = scorer.compute_text_metrics(experiment) | {"perplexity": outputs.get("perplexity")}
        is_comparable = corpus != "vist" or "VIST" in outputs.get("split", "VIST")
        published_values = PUBLISHED_SCORES[corpus][name] if is_comparable else ()
        published = dict(zip(METRIC_LABELS, published_values, strict=False))
        score_cells = [NumericCell(measured.get(metric), published.get(metric)) for metric in METRIC_LABELS]
        p_value_cell = ""
        if experiment.config != "latent" and (
            p_values := scorer.compute_p_values(experiment, Experiment("latent", corpus))
        ):
            p_value_cell = " / ".join(
                f"{p_values[metric]:.3f}" if metric in p_values else "-" for metric in list(METRIC_LABELS)[:3]
            )
        rows.append([name, *score_cells, p_value_cell, scorer.format_training_status(experiment)])
    header = ["system", *METRIC_LABELS.values(), "p", "training"]
    notes = [
        "p is the two-sided paired bootstrap's, against LATENT, for the first three scores.",
        "Perplexity is per word, given what the system has planned.",
        *scorer.format_setup_notes(experiments),
    ]
    return Table(f"Explainable Plots, {title}", header, rows, notes)


def build_example_story_table(scorer: ExperimentScorer) -> Table:
    """Builds Table 5 from `scorer`: each system's story for `EXAMPLE_TITLE`."""
    rows = [
        [name, (scorer.load_outputs(Experiment(config)) or {}).get("shown", ["not run"])[0]]
        for name, config in SYSTEMS.items()
    ]
    title = f'Explainable Plots, Table 5: stories for "{EXAMPLE_TITLE}"'
    return Table(title, ["system", "story"], rows, scorer.format_setup_notes(make_experiments(SYSTEMS)))


def build_learned_outline_table(scorer: ExperimentScorer) -> Table:
    """Builds Table 6 from `scorer`: outlines of a sample story before and after the joint stage."""
    story = read_stories(SAMPLE_STORIES).stories[0]
    roles = ("summarizer", "planner")
    rows = []
    for label, experiment in JOINT_STAGE_EXPERIMENTS.items():
        outlines = (scorer.load_outputs(experiment) or {}).get("learned_outlines", {})
        rows.append([label, *(outlines.get(role, "not run") for role in roles)])
    notes = [
        f"{story.title}: {' '.join(story.sentences)}",
        *scorer.format_setup_notes([Experiment("latent")]),
    ]
    return Table("Explainable Plots, Table 6: learned outlines", ["joint stage", *roles], rows, notes)


def build_title_length_table(scorer: ExperimentScorer) -> Table:
    """Builds Figure 4 from `scorer`: BLEU-4 by the number of words in the title."""

    def make_bleu_cell(experiment: Experiment, word_count: int) -> Cell:
        metrics = scorer.compute_text_metrics(experiment, lambda title: len(title.split()) == word_count)
        return NumericCell(metrics.get("bleu4"))

    rows = [
        [name, *(make_bleu_cell(Experiment(config), word_count) for word_count in TITLE_LENGTHS)]
        for name, config in SYSTEMS.items()
    ]
    header = ["system", *map(str, TITLE_LENGTHS)]
    notes = ["BLEU-4 by words in the title.", *scorer.format_setup_notes(make_experiments(SYSTEMS))]
    axis_labels = "words in the title", "BLEU-4"
    return Table("Explainable Plots, Figure 4: title length", header, rows, notes, axis_labels)


def build_corpus_size_table(scorer: ExperimentScorer) -> Table:
    """Builds Figure 5 from `scorer`: BLEU-4 by the fraction of the training stories used."""
    rows: list[list[Cell]] = []
    for name, config in SYSTEMS.items():
        experiments = [Experiment(config, train_fraction=fraction) for fraction in TRAIN_FRACTIONS]
        # The `bool` filter accepts every non-empty title and disables METEOR.
        cells = [
            NumericCell(scorer.compute_text_metrics(experiment, bool).get("bleu4"))
            for experiment in experiments
        ]
        rows.append([name, *cells, scorer.format_training_status(*experiments)])
    header = ["system", *(f"{fraction:.0%}" for fraction in TRAIN_FRACTIONS), "training"]
    notes = [
        "BLEU-4 by share of the training stories.",
        *scorer.format_setup_notes(make_experiments(SYSTEMS)),
    ]
    axis_labels = "share of the training stories", "BLEU-4"
    return Table("Explainable Plots, Figure 5: corpus size", header, rows, notes, axis_labels)


def build_human_rating_table(corpus: Corpus, scorer: ExperimentScorer) -> Table:
    """Builds Table 2 for `corpus` from the rating sheets, which it first writes from `scorer` if missing."""
    relative_directory = f"ratings/plots_{corpus}"
    experiments = make_experiments(SYSTEMS, corpus)
    ratings = []
    if system_outputs := scorer.load_aligned_outputs(experiments):
        titles = system_outputs[0]["sources"]
        items = [
            RatingItem({"title": titles[index], "story": outputs["outputs"][index]}, [name])
            for index in np.random.default_rng(0).permutation(len(titles))[:RATED_TITLE_COUNT]
            for name, outputs in zip(SYSTEMS, system_outputs, strict=True)
        ]
        directory = scorer.runner.directory / relative_directory
        answer_values = {str(value): value for value in range(1, 11)}
        ratings = collect_ratings(directory, items, RATING_QUESTIONS, answer_values, scorer.runner.encoding)
    question_groups = [
        [rating for rating in ratings if rating.question == question] for question in RATING_QUESTIONS
    ]

    def make_mean_rating_row(system: str) -> Sequence[Cell]:
        answers = [
            [rating.answer for rating in group if system in rating.systems] for group in question_groups
        ]
        overall_mean = geometric_mean(map(fmean, answers)) if all(answers) else None
        mean_cells = [NumericCell(fmean(values) if values else None) for values in answers]
        return [system, *mean_cells, NumericCell(overall_mean)]

    alpha_cells = [
        NumericCell(compute_krippendorff_alpha(group, lambda a, b: (a - b) ** 2)) for group in question_groups
    ]
    rows: list[Sequence[Cell]] = [
        *map(make_mean_rating_row, SYSTEMS),
        ["Krippendorff's alpha", *alpha_cells, ""],
    ]
    header = ["system", *RATING_QUESTIONS, "geometric mean"]
    instructions = (
        f"{len(ratings):,} marks. In {relative_directory}/sheets, give each story 1 to 10 for fluency (its "
        "sentences are grammatical), relevance (it fits the title) and coherence (it hangs together)."
    )
    notes = [instructions, *scorer.format_setup_notes(experiments)]
    return Table("Explainable Plots, Table 2: human ratings", header, rows, notes)


_COMPARISON_TABLES: dict[str, tuple[str, Mapping[str, str], Corpus]] = {
    "table1": ("Table 1: ROCStories", SYSTEMS, "rocstories"),
    "table1_vist": ("Table 1: VIST", SYSTEMS, "vist"),
    "table3": ("Table 3: ablations", ABLATION_SYSTEMS, "rocstories"),
    "table4": ("Table 4: variational inference", VARIATIONAL_SYSTEMS, "rocstories"),
}
TARGETS = {
    **{
        name: (
            functools.partial(build_comparison_table, title, systems, corpus),
            make_experiments(systems, corpus),
        )
        for name, (title, systems, corpus) in _COMPARISON_TABLES.items()
    },
    "table5": (build_example_story_table, make_experiments(SYSTEMS)),
    "table6": (build_learned_outline_table, list(JOINT_STAGE_EXPERIMENTS.values())),
    "figure4": (build_title_length_table, make_experiments(SYSTEMS)),
    "figure5": (
        build_corpus_size_table,
        [
            Experiment(config, train_fraction=fraction)
            for fraction in TRAIN_FRACTIONS[::-1]
            for config in SYSTEMS.values()
        ],
    ),
    "human": (functools.partial(build_human_rating_table, "rocstories"), make_experiments(SYSTEMS)),
    "human_vist": (functools.partial(build_human_rating_table, "vist"), make_experiments(SYSTEMS, "vist")),
}
"""Per target: its table builder and the experiments that it requires."""
