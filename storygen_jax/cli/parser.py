"""Command-line argument parsing."""

import argparse
import dataclasses
from collections.abc import Sequence

from storygen_jax.cli.option_groups import (
    BASE_HELP,
    FILE_LIST_OPTIONS,
    add_data_arguments,
    add_decoding_arguments,
    add_distributed_arguments,
    add_generation_arguments,
    add_json_argument,
    add_model_arguments,
    add_resource_arguments,
    add_scoring_arguments,
    add_task_argument,
)
from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.columns import MAPPABLE_FIELDS

DECODE_FLAGS = (*(field.name for field in dataclasses.fields(DecodeSettings)), "seed")
OUTPUT_FILE_FLAGS = (
    *("--outputs", "--references", "--sources", "--baseline", "--task", "--limit"),
    *("--save", "--json", "--no-meteor", "--encoding", "--column"),
)
"""The flags of `evaluate` that apply without a model."""
CONFIG_HELP = (
    "packaged config name or .py file, with an optional suffix :tiny, :small or :paper; or a run.json"
)
OVERRIDES_HELP = "Override any setting with --config.KEY=VALUE, such as --config.train.steps=100."


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the command line, and exits on a usage error.

    Args:
        argv: Arguments, without the program name.

    Returns:
        The parsed arguments. `--config.KEY` and `--plan.KEY` options, which cannot be declared in
        argparse, are in the `overrides` and `plan` dictionaries. `given_flags` lists the flags in `argv`.
    """
    parser = _build_parser()
    standard_argv = []
    remaining = list(argv)
    dotted_options: dict[str, dict[str, str]] = {"config": {}, "plan": {}}
    while remaining:
        argument = remaining.pop(0)
        name, equals, value = argument.removeprefix("--").partition("=")
        group, dot, key = name.partition(".")
        if not (argument.startswith("--") and dot and group in ("config", "noconfig", "plan")):
            standard_argv.append(argument)
        elif group == "noconfig":
            dotted_options["config"][key] = "false"
        elif equals or not remaining or remaining[0].startswith("--"):
            dotted_options[group][key.replace("-", "_")] = value if equals else "true"
        else:
            dotted_options[group][key.replace("-", "_")] = remaining.pop(0)
    arguments = parser.parse_args(standard_argv)
    for group, supported_commands in (
        ("config", ("train", "prepare", "export", "reproduce")),
        ("plan", ("write", "evaluate")),
    ):
        if dotted_options[group] and arguments.command not in supported_commands:
            parser.error(f"{arguments.command} does not accept --{group}.KEY options")
    flags = [argument.partition("=")[0] for argument in argv if argument.startswith("--")]
    arguments.given_flags = list(dict.fromkeys(flags))
    if arguments.command in ("evaluate", "judge"):
        # argparse would keep only the last value.
        for flag in arguments.given_flags:
            is_repeatable = flag == "--column" or isinstance(getattr(arguments, flag[2:], None), list)
            if flags.count(flag) > 1 and not is_repeatable:
                parser.error(f"{flag} takes one value, but is given {flags.count(flag)} times")
    host_options_set = [
        getattr(arguments, name, None) is not None for name in ("coordinator", "processes", "process_id")
    ]
    if any(host_options_set) and not (all(host_options_set) and ":" in arguments.coordinator):
        parser.error("--coordinator HOST:PORT, --processes and --process-id must be set together")
    arguments.distributed = getattr(arguments, "distributed", False) or any(host_options_set)
    arguments.columns = {}
    for option in getattr(arguments, "column", ()):
        field_name, equals, column_name = option.partition("=")
        field_name = field_name.strip().lower()
        if not equals or field_name not in MAPPABLE_FIELDS or field_name in arguments.columns:
            parser.error(
                f"--column {option}: expected FIELD=NAME, once per FIELD in {', '.join(MAPPABLE_FIELDS)}"
            )
        arguments.columns[field_name] = column_name
    if arguments.columns and getattr(arguments, "input", "") is None:
        parser.error("--column requires --input")
    arguments.overrides = dotted_options["config"]
    arguments.plan = dotted_options["plan"]
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="storygen", description="Story generation that you can steer and inspect."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_subcommand(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        if name in ("train", "evaluate", "write", "end", "infill", "summarize"):
            add_distributed_arguments(subparser)
        if name not in ("export", "explain", "demo"):
            subparser.add_argument(
                "--encoding",
                help="encoding of text files without a byte-order mark (default: utf-8, else cp1252)",
            )
        if name not in ("export", "explain", "demo", "reproduce"):
            subparser.add_argument(
                "--column",
                action="append",
                default=[],
                metavar="FIELD=NAME",
                help=f"read FIELD ({', '.join(MAPPABLE_FIELDS)}) from this column name or number; repeatable",
            )
        return subparser

    plan_help = "--plan.OPTION=VALUE sets a decoding option for the outline, such as --plan.temperature=1."
    write = add_subcommand("write", "Plan an outline for a title, and write the story.", plan_help)
    add_generation_arguments(write, "title")
    write.add_argument("--outline", help="write from this outline instead of a planned one")
    write.add_argument("--prefix", help="text that the story begins with")
    write.add_argument(
        "--require", action="append", default=[], metavar="WORD", help="word that must appear; repeatable"
    )
    write.add_argument("--long", action="store_true", help="plan beats, then write a passage for each")
    write.add_argument(
        "--beat", action="append", default=[], help="write a passage for this beat; repeatable, in order"
    )

    infill = add_subcommand("infill", "Fill each ___ in a text so that it fits both sides.")
    add_generation_arguments(infill, "text")

    summarize = add_subcommand("summarize", "Summarize the plot of a story in an outline.")
    add_generation_arguments(summarize, "story", "story file; a story that has an outline keeps it")
    summarize.add_argument("--title", help="title of the story")

    end = add_subcommand("end", "Write the last sentence of a story.")
    add_generation_arguments(end, "context")
    end.add_argument(
        "--keyphrase",
        action="append",
        default=[],
        help="context phrase that the ending should use; repeatable",
    )

    score = add_subcommand("score", "Compute the log-probability of a story or an ending.")
    score.add_argument("source", nargs="?", help="the title or context")
    score.add_argument("text", nargs="?", help="the story or ending")
    score.add_argument(
        "--input", metavar="FILE", help="story file, or text file with a tab between source and text"
    )
    score.add_argument("--outline", help="score given this outline instead of a planned one")
    add_task_argument(score)
    add_model_arguments(score)
    add_json_argument(score)

    train = add_subcommand("train", "Train a model, or resume its run.", OVERRIDES_HELP)
    train.add_argument("--config", required=True, help=CONFIG_HELP)
    train.add_argument("--workdir", required=True, metavar="DIRECTORY", help="run directory")
    add_data_arguments(train)
    train.add_argument(
        "--init-from", metavar="MODEL", help="fine-tune this run, export, 'bundled' or 'large'"
    )
    train.add_argument(
        "--word-vectors", metavar="FILE", help="GloVe-format file to initialize GRU or IE+GA embeddings"
    )
    train.add_argument(
        "--reuse-from", metavar="RUN", help="reuse the completed pre-training stages of this run"
    )
    train.add_argument("--base", metavar="DIRECTORY", help=BASE_HELP)
    train.add_argument("--dry-run", action="store_true", help="only validate the config and the options")
    add_resource_arguments(train)
    train.add_argument(
        "--judge", metavar="DIRECTORY", help="select the best checkpoint by this judge's win rate"
    )
    train.add_argument(
        "--baseline", metavar="FILE", help="baseline validation endings for --judge (default: the references)"
    )

    judge = add_subcommand(
        "judge", "Compute a Story Cloze judge's accuracy, or a win rate between two systems."
    )
    judge.add_argument(
        "--model", required=True, metavar="DIRECTORY", help="a run or an export of --config=judge"
    )
    judge.add_argument("--data", metavar="FILE", help="labelled Story Cloze file, to compute accuracy")
    judge.add_argument("--sources", metavar="FILE", help="contexts of the endings")
    judge.add_argument("--outputs", metavar="FILE", help="endings to evaluate")
    judge.add_argument("--baseline", metavar="FILE", help="endings to compare against")
    judge.add_argument("--json", action="store_true", help="print one JSON object")

    evaluate = add_subcommand(
        "evaluate", "Compute metrics of a model on a split, or of an output file.", plan_help
    )
    add_model_arguments(evaluate)
    add_json_argument(evaluate)
    add_task_argument(evaluate)
    add_data_arguments(evaluate)
    add_scoring_arguments(evaluate)
    evaluate.add_argument("--save", metavar="DIRECTORY", help="directory for outputs and scores")
    evaluate.add_argument("--outputs", metavar="FILE", help="score this file instead of a model")
    evaluate.add_argument(
        "--references", **FILE_LIST_OPTIONS, help="reference texts for --outputs; each file adds a reference"
    )
    evaluate.add_argument("--sources", metavar="FILE", help="the titles or contexts for --outputs")
    evaluate.add_argument(
        "--baseline", metavar="PATH", help="a model or its outputs, for a significance test"
    )
    add_decoding_arguments(evaluate)

    _add_compare_arguments(add_subcommand("compare", "Compare runs' settings and metrics over seeds."))

    explain = add_subcommand("explain", "Plot word attributions of a story or an ending, or training curves.")
    exclusive_group = explain.add_mutually_exclusive_group(required=True)
    exclusive_group.add_argument("source", nargs="?", help="the title or context")
    exclusive_group.add_argument("--curves", action="store_true", help="plot the training curves of --model")
    explain.add_argument("text", nargs="?", help="the story or ending (default: generated by the model)")
    explain.add_argument("--outline", help="use this outline instead of a planned one")
    explain.add_argument("--seed", type=int, default=0, help="sampling seed (default 0)")
    explain.add_argument("--output", required=True, metavar="FILE", help="a new .png or .svg file")
    add_task_argument(explain)
    add_model_arguments(explain)

    demo = add_subcommand("demo", "Serve a web interface for a model on localhost.")
    demo.add_argument("--port", type=int, help="TCP port (default: the first free port from 7860)")
    add_model_arguments(demo)

    prepare = add_subcommand(
        "prepare", "Download a corpus, tokenize stories, or build a TFDS dataset.", OVERRIDES_HELP
    )
    exclusive_group = prepare.add_mutually_exclusive_group(required=True)
    exclusive_group.add_argument("--config", help=CONFIG_HELP)
    exclusive_group.add_argument("--tfds", choices=("roc_stories", "vist", "story_cloze"))
    exclusive_group.add_argument("--download", choices=("roc_stories", "vist", "story_cloze", "conceptnet"))
    add_data_arguments(prepare)
    prepare.add_argument("--output", metavar="DIRECTORY", help="output directory for --tfds or --download")
    prepare.add_argument("--url", help="mirror URL for --download")

    export = add_subcommand(
        "export",
        "Write a self-contained model directory.",
        "--config.decode.KEY=VALUE and --config.plan.KEY=VALUE set its default decoding.",
    )
    export.add_argument("--model", required=True, metavar="DIRECTORY", help="run or export directory")
    export.add_argument(
        "--checkpoint",
        choices=("best", "latest"),
        help="default: best, or latest if fine-tuning never improved validation",
    )
    export.add_argument(
        "--keep-names", action="store_true", help="keep every name of the training corpus; for public corpora"
    )
    export.add_argument(
        "--output", required=True, metavar="DIRECTORY", help="output directory; must not exist"
    )
    export.add_argument(
        "--format",
        choices=("storygen", "transformers", "peft"),
        default="storygen",
        help="the library that loads the export",
    )
    export.add_argument("--base", metavar="DIRECTORY", help=BASE_HELP)
    export.add_argument("--precision", choices=("float32", "float16", "int8"), default="float32")

    reproduce = add_subcommand("reproduce", "Train, decode and score the papers' tables.", OVERRIDES_HELP)
    _add_reproduce_arguments(reproduce)
    return parser


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a model or a directory of runs; baseline first"
    )
    add_task_argument(parser)
    add_data_arguments(parser)
    add_scoring_arguments(parser)
    parser.add_argument(
        "--metric",
        dest="metrics",
        action="append",
        default=[],
        metavar="NAME",
        help="show this metric; repeatable",
    )
    parser.add_argument("--output", metavar="DIRECTORY", help="write comparison.md, .csv, .tex and .png here")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets", nargs="+", metavar="TARGET", help="all, writerforcing, plots, or one such as plots.table1"
    )
    parser.add_argument(
        "--workdir",
        required=True,
        metavar="DIRECTORY",
        help="directory for runs, outputs, tables and rating sheets",
    )
    parser.add_argument("--size", choices=("tiny", "small", "paper"), default="paper")
    parser.add_argument(
        "--data", **FILE_LIST_OPTIONS, help="ROCStories files (default at size tiny: the sample stories)"
    )
    parser.add_argument("--vist", **FILE_LIST_OPTIONS, help="VIST files")
    add_resource_arguments(parser)
    parser.add_argument("--judge", metavar="DIRECTORY", help="a trained judge, for win rates")
    parser.add_argument("--cloze", metavar="FILE", help="a labelled Story Cloze file to train a judge on")
    parser.add_argument(
        "--minutes",
        type=float,
        default=0,
        help="time limit for all training and decoding (default: no limit)",
    )
    parser.add_argument(
        "--limit", type=int, default=0, metavar="N", help="decode only the first N test items"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="number of experiments to run in parallel"
    )
    parser.add_argument(
        "--only", choices=("train", "score"), help="only train and decode, or only score existing outputs"
    )
