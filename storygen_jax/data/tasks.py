"""The registry of tasks. All other code reads what differs between tasks from a `TaskSpec`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from storygen_jax.config.schema import Task
from storygen_jax.data.examples import (
    Example,
    ExampleTexts,
    encode_ending_example,
    encode_sentences,
    encode_story_example,
    make_column,
    parse_sentences,
)
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.data.story import StoryRecord
from storygen_jax.errors import require
from storygen_jax.text.codec import Codec
from storygen_jax.text.paragraphs import (
    find_paragraph_starts,
    join_sentences,
    mark_paragraphs,
)


@dataclass(frozen=True)
class SplitProtocol:
    """A published ROCStories split: `train` rows, then two parts of `held_out_size` rows each."""

    name: str
    train: int
    held_out_size: int
    test_is_last: bool


@dataclass(frozen=True)
class TaskSpec:
    """What a task reads and generates.

    Attributes:
        source: Name of the input column.
        target: Name of the output column.
        derived_columns: Columns computed from the texts. `examples.COLUMNS` has all dtypes and markers.
        command: The command and `Model` method that perform the task.
        uses_title: Whether the source is the story's title.
        is_multi_sentence: Whether the target can have several sentences.
        parent_tasks: Tasks whose models this task may fine-tune without having seen its held-out stories.
        protocol: The published split of ROCStories.
        get_texts: Returns the texts of the example that a story provides.
        encode_example: Encodes those texts.
    """

    source: str
    target: str
    derived_columns: tuple[str, ...]
    command: str
    uses_title: bool
    is_multi_sentence: bool
    parent_tasks: tuple[Task, ...]
    protocol: SplitProtocol
    get_texts: Callable[[StoryRecord], ExampleTexts]
    encode_example: Callable[[Codec, ExampleTexts], Example]

    def encode_input(
        self,
        codec: Codec,
        source: str,
        target: str | None = None,
        outline: str | list[int] | None = None,
        keyphrases: Sequence[str] = (),
    ) -> Example:
        """Validates and encodes a user's raw texts.

        Args:
            codec: The model's codec.
            source: Title or context.
            target: Story or ending, if it is to be scored.
            outline: Outline text, or the planner's token ids.
            keyphrases: Phrases of the context that replace RAKE's.
        """
        source_sentences = parse_sentences(self.source, source)
        target_sentences = () if target is None else parse_sentences(self.target, target)
        texts = ExampleTexts(
            source_sentences,
            target_sentences,
            " ".join(parse_sentences("outline", outline)) if isinstance(outline, str) else outline,
            keyphrases,
            is_user_input=True,
            paragraph_starts=find_paragraph_starts([target or ""], target_sentences),
        )
        return self.encode_example(codec, texts)


TASKS: dict[Task, TaskSpec] = {
    "story": TaskSpec(
        source="title",
        target="story",
        derived_columns=("outline",),
        command="write",
        uses_title=True,
        is_multi_sentence=True,
        # The training split for endings contains stories that this task holds out.
        parent_tasks=("story",),
        protocol=SplitProtocol("Plan-and-Write", train=78_529, held_out_size=9_816, test_is_last=True),
        get_texts=lambda story: ExampleTexts(
            [story.title], story.sentences, story.outline or None, paragraph_starts=story.paragraph_starts
        ),
        encode_example=encode_story_example,
    ),
    "ending": TaskSpec(
        source="context",
        target="ending",
        derived_columns=("keyphrases", "keyphrase_scores"),
        command="end",
        uses_title=False,
        is_multi_sentence=False,
        parent_tasks=("story", "ending"),
        protocol=SplitProtocol("Guan et al.", train=89_999, held_out_size=4_081, test_is_last=False),
        get_texts=lambda story: ExampleTexts(story.sentences[:-1], story.sentences[-1:]),
        encode_example=encode_ending_example,
    ),
}


def get_task_spec(task: Task) -> TaskSpec:
    """Returns the spec of `task`, or raises an error that lists the valid tasks."""
    require(task in TASKS, f"task must be {' or '.join(TASKS)}, not {task!r}")
    return TASKS[task]


def get_sources_and_references(stories: Sequence[StoryRecord], task: Task) -> tuple[list[str], list[str]]:
    """Returns the input text and the reference text of each of `stories` for `task`."""
    examples = list(map(TASKS[task].get_texts, stories))
    references = [join_sentences(mark_paragraphs(texts.target, texts.paragraph_starts)) for texts in examples]
    return [" ".join(texts.source) for texts in examples], references


def encode_stories(stories: Sequence[StoryRecord], task: Task, codec: Codec) -> dict[str, RaggedArray]:
    """Returns the columns of `task`, with one row for each of `stories`."""
    spec = TASKS[task]
    rows: dict[str, list[Any]] = defaultdict(list)
    for story in stories:
        for name, values in spec.encode_example(codec, spec.get_texts(story)).columns.items():
            rows[name].append(values)
    return {name: make_column(name, rows[name]) for name in (spec.source, spec.target, *spec.derived_columns)}


def encode_beats(stories: Sequence[StoryRecord], codec: Codec) -> dict[str, RaggedArray]:
    """Returns the columns "beats", separated by SEP, and "passage_lengths", with one row per story."""
    return {
        "beats": RaggedArray.from_rows([encode_sentences("beats", story.beats, codec) for story in stories]),
        "passage_lengths": RaggedArray.from_rows([story.passage_lengths for story in stories]),
    }
