"""Assembles training files from ROCStories, model-labelled outlines and model-written stories.

python -m models.corpus labeller WORKDIR --rocstories FILE...   # labeller.jsonl, unlabelled.jsonl
python -m models.corpus teacher WORKDIR --rocstories FILE...    # corpus.jsonl, validation.jsonl
"""

import argparse
import csv
import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from storygen_jax.data.readers import read_stories
from storygen_jax.data.splits import compute_fingerprint, load_splits
from storygen_jax.data.story import StoryRecord
from storygen_jax.text.tokenization import is_content_word

DATA_DIRECTORY = Path(__file__).parent / "data"
PAST_TENSE_TITLE = "In the past tense"
"""The labeller reads this title as a request for a past-tense outline."""
PAST_TENSE_SHARE = 0.12
BEAT_SHARE = 0.45
"""The share of ROCStories that is also split into two passages with a beat each."""
WRITTEN_REPEAT_COUNT = 2
VALIDATION_STORY_COUNT = 400
MAX_STORY_CHARACTERS = 400
"""ROCStories allows 70 characters in a sentence. A longer row is damaged."""

type Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    """Returns the objects of the JSON Lines file at `path`."""
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Writes `records` to `path` as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def load_rocstories(paths: Sequence[Path]) -> tuple[list[StoryRecord], list[StoryRecord]]:
    """Returns the stories in `paths` that no protocol holds out, and some cased validation stories."""
    splits = load_splits("story", paths)
    assert splits.method.startswith("published"), "the files do not contain the published held-out stories"
    # The stories that the endings protocol holds out are a subset of these.
    held_out = set(map(compute_fingerprint, splits.validation + splits.test))
    stories = [story for path in paths for story in read_stories(path).stories]
    train = [story for story in stories if compute_fingerprint(story) not in held_out]
    train = [story for story in train if sum(map(len, story.sentences)) <= MAX_STORY_CHARACTERS]
    validation = [story for story in splits.validation if not story.sentences[0].islower()]
    return train, validation[:VALIDATION_STORY_COUNT]


def load_written_stories() -> tuple[list[Record], list[Record]]:
    """Returns the model-written training records, and every 50th for validation."""
    records = read_records(DATA_DIRECTORY / "model_written_stories.jsonl")
    return [record for index, record in enumerate(records) if index % 50], records[::50]


def restyle_title(title: str, text: str, rng: random.Random) -> str:
    """Returns `title` in a random capitalization, since ROCStories' titles are all in lower case."""
    common_words = set(re.findall(r"\b[a-z]+", text))
    names = {word for word in re.findall(r"\b[A-Z][a-z]+", text) if is_content_word(word.lower())}
    spellings = {name.lower(): name for name in names if name.lower() not in common_words}
    lower = re.sub(r"\w+", lambda match: spellings.get(match[0], match[0]), title.lower())
    title_case = " ".join(word[0].upper() + word[1:] for word in lower.split())
    return rng.choices([title, lower, lower[:1].upper() + lower[1:], title_case], [3, 1, 3, 2])[0]


def get_title(story: StoryRecord) -> str:
    """Returns the title of `story` or, if it has none, its most frequent common word."""
    if story.title:
        return story.title
    words = filter(is_content_word, re.findall(r"\b[a-z]{3,}\b", " ".join(story.sentences)))
    counts = Counter(words)
    return max(counts, key=lambda word: (counts[word], len(word)), default="untitled")


def plan_labels(story: StoryRecord) -> tuple[str, list[tuple[str, ...]]]:
    """Returns the title under which `story` is labelled, and its passages if it is to get beats."""
    rng = random.Random(compute_fingerprint(story))
    title = PAST_TENSE_TITLE if rng.random() < PAST_TENSE_SHARE else get_title(story)
    split_index = rng.choice((2, 3))
    passages = [story.sentences[:split_index], story.sentences[split_index:]]
    return title, passages if rng.random() < BEAT_SHARE else []


def load_labelled_records(stories: Sequence[StoryRecord]) -> Iterator[Record]:
    """Yields a record for each model-labelled outline of `stories`, or of a span of their sentences."""
    stories_by_fingerprint = {compute_fingerprint(story).hex(): story for story in stories}
    with (DATA_DIRECTORY / "model_labelled_outlines.csv").open(newline="", encoding="utf-8") as file:
        for label in csv.DictReader(file):
            if story := stories_by_fingerprint.get(label["fingerprint"]):
                title = PAST_TENSE_TITLE if label["style"] == "past" else story.title
                sentences = story.sentences[int(label["start"]) : int(label["stop"])]
                yield {"title": title, "outline": label["outline"], "sentences": sentences}


def build_labeller_files(workdir: Path, train: list[StoryRecord], validation: list[StoryRecord]) -> None:
    """Writes the labeller's training records, and the stories and passages that it is to label."""
    labelled = list(load_labelled_records(train))
    written = [record for record in load_written_stories()[0] if "sentences" in record]
    write_records(workdir / "labeller.jsonl", labelled[100:] + written[::5])
    write_records(workdir / "labeller_validation.jsonl", labelled[:100])
    unlabelled = []
    for story in train + validation:
        title, passages = plan_labels(story)
        unlabelled.append({"title": title, "sentences": story.sentences})
        unlabelled += [{"title": get_title(story), "sentences": passage} for passage in passages]
    write_records(workdir / "unlabelled.jsonl", unlabelled)


def build_teacher_files(workdir: Path, train: list[StoryRecord], validation: list[StoryRecord]) -> None:
    """Joins the labeller's labels.jsonl to the stories, and adds the model-written ones."""
    outlines = {record["text"]: record["outline"] for record in read_records(workdir / "labels.jsonl")}
    outlines |= {" ".join(record["sentences"]): record["outline"] for record in load_labelled_records(train)}
    rng = random.Random(0)

    def make_records(stories: Sequence[StoryRecord], written: Sequence[Record]) -> Iterator[Record]:
        for story in stories:
            text = " ".join(story.sentences)
            title = restyle_title(get_title(story), text, rng)
            yield {"title": title, "outline": outlines[text], "sentences": story.sentences}
            passages = [" ".join(passage) for passage in plan_labels(story)[1]]
            beats = [outlines[passage] for passage in passages]
            if beats and all(beats):
                yield {"title": title, "beats": beats, "passages": passages}
        for record in written:
            text = " ".join(record.get("sentences") or record["passages"])
            yield record | {"title": restyle_title(record["title"], text, rng)}

    written_train, written_validation = load_written_stories()
    write_records(workdir / "corpus.jsonl", make_records(train, written_train * WRITTEN_REPEAT_COUNT))
    write_records(workdir / "validation.jsonl", make_records(validation, written_validation))


def main() -> None:
    """Runs the step that the command line names."""
    steps = {"labeller": build_labeller_files, "teacher": build_teacher_files}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=steps)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--rocstories", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    steps[arguments.step](arguments.workdir, *load_rocstories(arguments.rocstories))


if __name__ == "__main__":
    main()
