"""Handlers of the subcommands. Each takes the namespace that `parse_arguments` returns."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import batched
from pathlib import Path
from typing import Any

import storygen_jax as sg
from storygen_jax.cli.parser import DECODE_FLAGS, OUTPUT_FILE_FLAGS
from storygen_jax.data.columns import RecordSchema
from storygen_jax.data.inputs import (
    CONTEXT_SCHEMA,
    TEXT_SCHEMA,
    TITLE_SCHEMA,
    get_beats,
    get_text,
    read_inputs,
    read_scoring_inputs,
)
from storygen_jax.data.readers import SkippedRow, describe_skipped_rows, read_stories
from storygen_jax.data.records import Record
from storygen_jax.data.story import StoryRecord
from storygen_jax.errors import require
from storygen_jax.text.tokenization import ANSI_ESCAPE

INPUT_CHUNK_SIZE = 1024
_CONTROL_SEQUENCE = re.compile(rf"{ANSI_ESCAPE.pattern}|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_write(arguments: Namespace) -> None:
    """Generates and prints stories for each input title."""
    records = _read_input_records(arguments, TITLE_SCHEMA)
    model = _load_model(arguments)
    options = _get_decode_options(arguments) | _select_arguments(arguments, "n", "plan", "require", "long")
    for chunk in batched(records, _get_chunk_size(arguments)):
        for stories in model.write(
            [get_text(record, "title") or "" for record in chunk],
            outline=[get_text(record, "outline") or arguments.outline for record in chunk],
            prefix=[get_text(record, "prefix") or arguments.prefix for record in chunk],
            beats=[get_beats(record) or arguments.beat for record in chunk],
            **options,
        ):
            if arguments.json:
                _print_json(stories)
            else:
                _print_text("\n".join(map(_format_story, stories)))


def run_end(arguments: Namespace) -> None:
    """Generates and prints endings for each input context."""
    chunks = _read_text_chunks(arguments, CONTEXT_SCHEMA)
    model = _load_model(arguments)
    options = _get_decode_options(arguments)
    for contexts in chunks:
        for endings in model.end(contexts, n=arguments.n, keyphrases=arguments.keyphrase, **options):
            if arguments.json:
                _print_json(endings)
                continue
            _print_text(f"Context:    {endings[0].context}\nKeyphrases: {'; '.join(endings[0].keyphrases)}")
            print("".join(f"Ending:     {ending.text}\n" for ending in endings))


def run_infill(arguments: Namespace) -> None:
    """Prints each input text with its gaps filled."""
    chunks = _read_text_chunks(arguments, TEXT_SCHEMA)
    model = _load_model(arguments)
    for texts in chunks:
        for results in model.infill(texts, n=arguments.n, **_get_decode_options(arguments)):
            if arguments.json:
                _print_json(results)
            else:
                _print_text("\n".join(result.text for result in results))


def run_summarize(arguments: Namespace) -> None:
    """Prints an outline for each input story. The JSON lines are a training file."""
    require(not (arguments.input and arguments.title), "--title applies to one story, not to --input")
    model = _load_model(arguments)
    stories = [StoryRecord(arguments.title, (arguments.source,))]
    if arguments.input:
        corpus = read_stories(arguments.input, arguments.encoding, arguments.columns)
        skipped_notes = [f"skipped {row.source} line {row.line}: {row.reason}" for row in corpus.skipped]
        for note in corpus.notes + skipped_notes:
            print(f"note: {note}", file=sys.stderr)
        stories = corpus.stories
    for chunk in batched(stories, _get_chunk_size(arguments)):
        unlabelled = [story for story in chunk if not story.outline]
        summaries = iter(
            model.summarize(
                [" ".join(story.sentences) for story in unlabelled],
                title=[story.title or None for story in unlabelled],
                n=arguments.n,
                **_get_decode_options(arguments),
            )
        )
        for story in chunk:
            own_summary = sg.Summary(story.title or None, story.outline, " ".join(story.sentences))
            results = [own_summary] if story.outline else next(summaries)
            if arguments.json:
                _print_json(
                    results, {"beats": story.beats, "passages": story.passages} if story.beats else {}
                )
            else:
                _print_text("\n".join(result.outline for result in results))


def run_score(arguments: Namespace) -> None:
    """Prints the log-probability and perplexity of each (source, text) pair."""
    pair = [text for text in (arguments.source, arguments.text) if text is not None]
    require(len(pair) == (0 if arguments.input else 2), "pass either both source and text, or --input")
    model = _load_model(arguments)
    task = arguments.task or model.task
    rows: list[tuple[str, str, str | None]] = [(arguments.source, arguments.text, None)]
    if arguments.input:
        rows = read_scoring_inputs(arguments.input, task, arguments.encoding, arguments.columns)
    sources, texts, outlines = map(list, zip(*rows, strict=True))
    outlines = [outline or arguments.outline for outline in outlines]
    for result in model.score(sources, texts, outline=outlines, task=task):
        if arguments.json:
            _print_json([result])
        else:
            outline = "" if result.outline is None else f", given the outline: {result.outline}"
            perplexity = f"perplexity per word {result.perplexity:.2f}"
            _print_text(f"log-probability {result.log_probability:.2f}, {perplexity}{outline}")


def run_train(arguments: Namespace) -> None:
    """Trains or resumes a run, and prints its directory."""
    options = _select_arguments(
        arguments, "config", "workdir", "overrides", "init_from", "reuse_from", "dry_run"
    )
    resources = _select_arguments(
        arguments, "word_vectors", "base", "triples", "compressions", "judge", "baseline"
    )
    print(sg.train(**options, **resources, **_get_data_options(arguments)))


def run_evaluate(arguments: Namespace) -> None:
    """Prints the metrics of a model on a split, or of an output file."""
    options = _select_arguments(arguments, "task", "baseline", "meteor", "limit", "save")
    if arguments.outputs or arguments.references or arguments.sources:
        require(arguments.outputs and arguments.references, "--outputs and --references must be set together")
        unused_flags = [flag for flag in arguments.given_flags if flag not in OUTPUT_FILE_FLAGS]
        require(not unused_flags, f"--outputs cannot be combined with {', '.join(unused_flags)}")
        options |= _select_arguments(arguments, "outputs", "references", "sources", "encoding", "columns")
        result = sg.evaluate_outputs(**options)
    else:
        model = _load_model(arguments)
        options |= _select_arguments(arguments, "split", "plan")
        result = sg.evaluate(
            model, **options, **_get_data_options(arguments), **_get_decode_options(arguments)
        )
    _print_scores(result, arguments.json)


def run_compare(arguments: Namespace) -> None:
    """Prints the comparison table of runs."""
    options = _select_arguments(arguments, "runs", "split", "limit", "task", "metrics", "meteor", "output")
    comparison = sg.compare(**options, **_get_data_options(arguments))
    print(json.dumps(asdict(comparison)) if arguments.json else comparison.to_markdown().rstrip())


def run_judge(arguments: Namespace) -> None:
    """Prints a judge's accuracy, or the win rate of one system's endings over another's."""
    files = _select_arguments(arguments, "sources", "outputs", "baseline")
    require(
        not any(files.values()) if arguments.data else all(files.values()),
        "set either --data for the judge's accuracy, or --sources, --outputs and --baseline for a win rate",
    )
    if arguments.data:
        require(not arguments.columns, "--column does not apply to --data, which has Story Cloze's columns")
        result = sg.Judge(arguments.model).accuracy(arguments.data, arguments.encoding)
    else:
        result = sg.judge_outputs(
            arguments.model, **files, **_select_arguments(arguments, "encoding", "columns")
        )
    _print_scores(result, arguments.json)


def run_explain(arguments: Namespace) -> None:
    """Saves a plot of an explanation or of training curves, and prints its path."""
    from storygen_jax.api.figures import validate_image_path

    output_path = validate_image_path(arguments.output)
    if arguments.curves:
        print(sg.plot_training(arguments.model).save(output_path))
    else:
        options = _select_arguments(arguments, "source", "text", "outline", "task", "seed")
        print(sg.explain(model=_load_model(arguments), **options).save(output_path))


def run_demo(arguments: Namespace) -> None:
    """Serves the demo page until interrupted."""
    sg.demo(_load_model(arguments), port=arguments.port)


def run_prepare(arguments: Namespace) -> None:
    """Downloads a corpus, builds a TFDS dataset, or tokenizes and caches stories."""
    require(arguments.download or not arguments.url, "--url requires --download")
    if arguments.download:
        require(not arguments.columns, "--column cannot be combined with --download")
        print(*sg.download(arguments.download, arguments.output or ".", arguments.url), sep="\n")
        return
    require(bool(arguments.tfds) == bool(arguments.output), "--tfds and --output must be set together")
    if arguments.tfds:
        require(
            not (arguments.validation or arguments.test),
            "--tfds cannot be combined with --validation or --test; pass all files in --data",
        )
        files = [Path(path) for path in arguments.data]
        print(
            sg.build_dataset(arguments.tfds, files, arguments.output, arguments.encoding, arguments.columns)
        )
    else:
        dataset = sg.prepare(arguments.config, overrides=arguments.overrides, **_get_data_options(arguments))
        print("\n".join(dataset.report))


def run_reproduce(arguments: Namespace) -> None:
    """Runs the papers' experiments and prints the result tables."""
    files = _select_arguments(
        arguments, "workdir", "data", "vist", "triples", "compressions", "judge", "cloze"
    )
    options = _select_arguments(
        arguments, "size", "overrides", "minutes", "limit", "jobs", "only", "encoding"
    )
    for table_path in sg.reproduce(arguments.targets, **files, **options):
        print(table_path.read_text(encoding="utf-8"))


def run_export(arguments: Namespace) -> None:
    """Exports a model and prints the output directory."""
    options = _select_arguments(
        arguments, "model", "output", "checkpoint", "precision", "keep_names", "overrides", "format", "base"
    )
    print(sg.export(**options))


COMMAND_HANDLERS: dict[str, Callable[[Namespace], None]] = {
    "write": run_write,
    "end": run_end,
    "infill": run_infill,
    "summarize": run_summarize,
    "score": run_score,
    "train": run_train,
    "evaluate": run_evaluate,
    "compare": run_compare,
    "judge": run_judge,
    "explain": run_explain,
    "demo": run_demo,
    "prepare": run_prepare,
    "reproduce": run_reproduce,
    "export": run_export,
}


def _load_model(arguments: Namespace) -> "sg.Model":
    return sg.load(
        arguments.model,
        arguments.checkpoint,
        arguments.base,
        **_select_arguments(arguments, "precision", "batch_tokens"),
    )


def _select_arguments(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _get_data_options(arguments: Namespace) -> dict[str, Any]:
    return _select_arguments(arguments, "data", "validation", "test", "encoding", "columns")


def _get_decode_options(arguments: Namespace) -> dict[str, Any]:
    options = _select_arguments(arguments, *DECODE_FLAGS)
    return {name: value for name, value in options.items() if value is not None}


def _get_chunk_size(arguments: Namespace) -> int:
    """Returns how many inputs to process at once: enough to fill several batches of `--batch-tokens`."""
    return max(INPUT_CHUNK_SIZE, arguments.batch_tokens // 8)


def _read_input_records(arguments: Namespace, schema: RecordSchema) -> list[Record]:
    """Returns the records of `--input`, or one record with the positional input."""
    if arguments.input is None:
        return [Record("", 1, {schema.required[0]: arguments.source})]
    return read_inputs(arguments.input, schema, arguments.encoding, arguments.columns)


def _read_text_chunks(arguments: Namespace, schema: RecordSchema) -> list[list[str]]:
    """Returns the input texts in chunks, which bound the memory that decoding uses."""
    texts = [get_text(record, *schema.required) or "" for record in _read_input_records(arguments, schema)]
    return list(map(list, batched(texts, _get_chunk_size(arguments))))


def _format_story(story: "sg.Story") -> str:
    lines = [f"Title:   {story.title}"]
    if story.outline is not None:
        lines.append(f"Outline: {story.outline}")
    if isinstance(story, sg.LongStory):
        lines += [f"Beat {number}:  {beat}" for number, beat in enumerate(story.beats, 1)]
    return "\n".join([*lines, f"Story:   {story.text}", ""])


def _print_text(text: str) -> None:
    """Prints `text`, which may echo the input, without sequences that would control the terminal."""
    print(_CONTROL_SEQUENCE.sub("", text))


def _print_json(results: Sequence[Any], extra_fields: Mapping[str, Any] | None = None) -> None:
    """Prints the first result and `extra_fields` as one JSON line, with any others under "alternatives"."""
    best, *alternatives = (dict(vars(result)) for result in results)
    best |= extra_fields or {}
    print(json.dumps(best | {"alternatives": alternatives} if alternatives else best))


def _print_scores(result: dict[str, Any], as_json: bool) -> None:
    """Prints the notes and skipped rows of `result` to stderr, and its scores to stdout."""
    skipped_rows = [SkippedRow(**row) for row in result.get("skipped", ())]
    if skipped_rows:
        print(*describe_skipped_rows(skipped_rows), sep="\n", file=sys.stderr)
    for note in result.get("notes", ()):
        print(f"note: {note}", file=sys.stderr)
    if as_json:
        print(json.dumps(result))
        return
    from storygen_jax.config.loading import flatten_mapping

    for name, value in flatten_mapping(result).items():
        if name not in ("skipped", "notes") and not name.startswith("provenance.decoding."):
            formatted = f"{value:.4g}" if isinstance(value, float) else value
            print(f"{name:36} {'missing' if formatted is None else formatted}")
