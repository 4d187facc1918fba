"""Mutates valid story files and reports any exception other than `StorygenError`, or a slow read.

CI does not run it. Usage: python tests/fuzz_readers.py [SECONDS] [SEED]
"""

import logging
import random
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from story_files import FORMATTERS, make_corpus

from storygen_jax.data.inputs import CONTEXT_SCHEMA, TITLE_SCHEMA, get_beats, read_inputs, read_scoring_inputs
from storygen_jax.data.item_reader import ItemReader
from storygen_jax.data.readers import read_cloze, read_stories
from storygen_jax.errors import StorygenError

MAX_READ_SECONDS = 2
FRAGMENTS = [
    *'",;|\t\n\r\0[]{}:\\#*-_ 1²é.',
    *["", "\n\n", "null", "true", "NaN", "[]", "{}", '""', "\\ud83d", "\ufeff", "---\n", "# ", "1. ", "['"],
    *["<|endoftext|>", "<EOT>", "<EOL>", "</s>", " <eos> ", "title", "story", "ending", "context", "beats"],
    *[
        '"sentences":',
        '"passages":[1],',
        '"beats":["a"],',
        '"data":',
        '"id":[],',
        '"position":{},',
        "sentence1",
    ],
]
COLUMN_MAPPINGS = [{}] * 8 + [{"story": "2"}, {"title": ""}, {"title": "author"}, {"ending": "pages"}]


def mutate_text(text, rng):
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        start = rng.randrange(min(len(text), rng.choice([60, len(text)])) + 1)
        end = start + rng.choice([0, 0, 1, 5, 80, len(text)])
        fragment = rng.choice([*FRAGMENTS, text[rng.randrange(len(text) + 1) :][:40]])
        text = text[:start] + fragment * rng.choice([1] * 30 + [3, 3000]) + text[end:]
    return text


def run_readers(path, columns):
    with suppress(StorygenError):
        assert all(
            story.sentences and all(story.sentences) for story in read_stories(path, None, columns).stories
        )
    for read_file in (
        lambda: ItemReader(None, columns).read_references(path, "ending"),
        lambda: ItemReader(None, columns).read_outputs(path, "story", []),
        lambda: list(map(get_beats, read_inputs(path, TITLE_SCHEMA, None, columns))),
        lambda: read_inputs(path, CONTEXT_SCHEMA, None, columns),
        lambda: read_scoring_inputs(path, "ending", None, columns),
        lambda: read_cloze(path),
        lambda: read_stories(path.parent, None, columns),
    ):
        with suppress(StorygenError):
            read_file()


def run_fuzzer(seconds=600, seed=0):
    """Returns the number of distinct failures, and keeps one input for each."""
    logging.disable(logging.WARNING)
    rng = random.Random(seed)
    output_directory = Path(tempfile.mkdtemp(prefix="fuzz-readers-"))
    (input_directory := output_directory / "input").mkdir()
    text_formats = [name for name in FORMATTERS if not name.endswith((".xlsx", ".parquet"))]
    failures = set()
    input_count = 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        name = rng.choice(text_formats)
        text = mutate_text(FORMATTERS[name](make_corpus(rng), rng), rng)
        path = input_directory / (name if rng.random() < 0.9 else rng.choice(text_formats))
        path.write_text(text, encoding="utf-8")
        columns = rng.choice(COLUMN_MAPPINGS)
        input_count += 1
        start_time = time.process_time()
        try:
            run_readers(path, columns)
            failure = f"slow read of {path.name}" * (time.process_time() - start_time > MAX_READ_SECONDS)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failure = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        if failure and failure not in failures:
            failures.add(failure)
            print(failure, columns, path.rename(output_directory / f"{input_count}-{path.name}"), flush=True)
        path.unlink(missing_ok=True)
    print(f"{input_count:,} inputs, {len(failures)} distinct failures")
    return len(failures)


if __name__ == "__main__":
    sys.exit(bool(run_fuzzer(*map(int, sys.argv[1:]))))
