"""The groups of options that several subcommands share."""

import argparse
import dataclasses
from typing import Any, get_args

from storygen_jax.config.schema import DecodeSettings, Task

FILE_LIST_OPTIONS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
BASE_HELP = "directory of a LoRA run's pretrained base model (default: resolved by name)"


def add_generation_arguments(parser: argparse.ArgumentParser, source_name: str, input_help: str = "") -> None:
    """Adds the options of a command that generates text from a `source_name`, or from a file of them."""
    exclusive_group = parser.add_mutually_exclusive_group(required=True)
    exclusive_group.add_argument("source", nargs="?", metavar=source_name)
    exclusive_group.add_argument(
        "--input",
        metavar="FILE",
        help=input_help or f"table, JSON, directory, or text file with one {source_name} per line",
    )
    parser.add_argument("-n", type=int, default=1, help="number of alternatives to generate")
    add_model_arguments(parser)
    add_json_argument(parser)
    add_decoding_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `load`."""
    parser.add_argument(
        "--model",
        default="bundled",
        metavar="DIRECTORY",
        help="a run, an export, hf:owner/name, bundled (the default) or large (downloads 270 MB once)",
    )
    parser.add_argument("--checkpoint", choices=("best", "latest"), default="best")
    parser.add_argument("--base", metavar="DIRECTORY", help=BASE_HELP)
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16"), default="float32", help="precision of matrix products"
    )
    parser.add_argument(
        "--batch-tokens", type=int, default=0, metavar="N", help="tokens per device in a decoding batch"
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--json`."""
    parser.add_argument("--json", action="store_true", help="print one JSON line for each input")


def add_distributed_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `join_hosts`."""
    group = parser.add_argument_group("multi-host execution (run the same command on each host)")
    group.add_argument(
        "--distributed", action="store_true", help="detect the cluster from the Slurm or TPU environment"
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="address of process 0, for manual cluster setup"
    )
    group.add_argument("--processes", type=int, metavar="N", help="with --coordinator: number of processes")
    group.add_argument(
        "--process-id", type=int, metavar="I", help="with --coordinator: zero-based index of this process"
    )


def add_task_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--task`."""
    parser.add_argument(
        "--task", choices=get_args(Task), help="required only if no run directory determines it"
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the story files of each split."""
    parser.add_argument("--data", **FILE_LIST_OPTIONS, help="story files (default: the sample stories)")
    parser.add_argument("--validation", **FILE_LIST_OPTIONS, help="files of an explicit validation split")
    parser.add_argument("--test", **FILE_LIST_OPTIONS, help="files of an explicit test split")


def add_resource_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the extra files that IE+GA and SKELETON read."""
    parser.add_argument("--triples", metavar="FILE", help="IE+GA's triples, or ConceptNet's assertions")
    parser.add_argument("--compressions", metavar="FILE", help="SKELETON's sentences and their compressions")


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds one option per field of `DecodeSettings`, and `--seed`."""
    group = parser.add_argument_group("decoding (defaults come from the model's settings)")
    for field in dataclasses.fields(DecodeSettings):
        # Other values stay strings, which `override_settings` converts and validates.
        value_type = field.type if field.type in (int, float) else str
        group.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=value_type,
            help=field.metadata["description"],
            metavar=field.name[0].upper(),
        )
    group.add_argument("--seed", type=int, help="sampling seed (default 0)", metavar="S")


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that select the stories and metrics of an evaluation."""
    parser.add_argument(
        "--split",
        choices=("test", "validation", "all"),
        help="default: the test split, or if the data defines none, every story that the model has not used",
    )
    parser.add_argument("--limit", type=int, default=0, metavar="N", help="use only the first N stories")
    parser.add_argument("--no-meteor", dest="meteor", action="store_false", help="skip METEOR")
