"""Samples training records for the student from its teacher, until a time limit.

python -m models.distill stories TEACHER CORPUS --minutes 4 > stories.jsonl
"""

import argparse
import csv
import json
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import storygen_jax as sg
from models.corpus import DATA_DIRECTORY, Record, load_written_stories, read_records, restyle_title
from storygen_jax.text.outlines import remove_pasted_sentences
from storygen_jax.text.tokenization import split_sentences

SAMPLES_PER_OUTLINE = 4
SAMPLING_OPTIONS = {"temperature": 0.8, "top_k": 40, "rerank": False}
SOURCE_WEIGHTS = {"premises": 0.5, "corpus": 0.3, "summaries": 0.2}
"""The sampling weight of each outline source. The teacher's own summaries drift from the first two."""


def load_premises() -> list[Record]:
    """Returns the title and outline of each model-written premise and story."""
    with (DATA_DIRECTORY / "model_written_premises.csv").open(newline="", encoding="utf-8") as file:
        premises = list(csv.DictReader(file))
    return premises + [record for record in load_written_stories()[0] if "outline" in record]


def sample_stories(
    teacher: sg.Model, corpus: Sequence[Record], chunk_size: int, rng: random.Random
) -> Iterator[list[Record]]:
    """Yields chunks of five-sentence stories, each labelled with the teacher's own summary of it.

    The summary replaces the outline that prompted the story, which a sample follows only in part.
    """
    sources = {
        "premises": load_premises(),
        "corpus": [record for record in corpus if record.get("outline")],
        "summaries": [],
    }
    while True:
        names = rng.choices(list(SOURCE_WEIGHTS), list(SOURCE_WEIGHTS.values()), k=chunk_size)
        prompts = [rng.choice(sources[name] or sources["premises"]) for name in names]
        results = teacher.write(
            [prompt["title"] for prompt in prompts],
            outline=[prompt["outline"] for prompt in prompts],
            n=SAMPLES_PER_OUTLINE,
            samples=SAMPLES_PER_OUTLINE,
            max_length=87,
            seed=rng.randrange(2**31),
            **SAMPLING_OPTIONS,
        )
        stories = [story for stories in results for story in stories if len(split_sentences(story.text)) == 5]
        summaries = teacher.summarize(
            [story.text for story in stories],
            title=[story.title for story in stories],
            beam_size=1,
            max_length=35,
        )
        records = [
            {
                "title": restyle_title(summary.title, summary.text, rng),
                "outline": summary.outline,
                "sentences": sentences,
            }
            for summary in summaries
            if summary.outline.endswith(".")
            and remove_pasted_sentences(sentences := split_sentences(summary.text), summary.outline)
            == sentences
        ]
        sources["summaries"] += records
        yield records


def sample_passages(
    teacher: sg.Model, corpus: Sequence[Record], chunk_size: int, rng: random.Random
) -> Iterator[list[Record]]:
    """Yields chunks of long stories, whose beats are the sentences of the stories in `corpus`."""
    written = [record for record in load_written_stories()[0] if "sentences" in record]
    short_stories = [record for record in corpus if "sentences" in record]
    while True:
        prompts = rng.choices(written, k=chunk_size // 2) + rng.choices(short_stories, k=chunk_size // 2)
        stories = teacher.write(
            [prompt["title"] for prompt in prompts],
            beats=[prompt["sentences"] for prompt in prompts],
            samples=2,
            max_length=63,
            seed=rng.randrange(2**31),
            **SAMPLING_OPTIONS | {"temperature": 0.7, "rerank": True},
        )
        yield [{"title": story.title, "beats": story.beats, "passages": story.passages} for story in stories]


def main() -> None:
    """Prints the records that the command line asks for, as JSON Lines."""
    samplers = {"stories": sample_stories, "passages": sample_passages}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=samplers)
    parser.add_argument("teacher")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--base")
    parser.add_argument("--batch-tokens", type=int, default=2**18)
    parser.add_argument("--chunk-size", type=int, default=2048)
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    teacher = sg.load(
        arguments.teacher, base=arguments.base, precision="bfloat16", batch_tokens=arguments.batch_tokens
    )
    corpus = read_records(arguments.corpus)
    for records in samplers[arguments.kind](
        teacher, corpus, arguments.chunk_size, random.Random(arguments.seed)
    ):
        print(*map(json.dumps, records), sep="\n", flush=True)
        if time.monotonic() > deadline:
            return


if __name__ == "__main__":
    main()
