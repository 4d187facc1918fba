"""Builds the judge's examples: a context with a correct and an incorrect ending, as BERT word pieces."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from storygen_jax.config.schema import DataSettings
from storygen_jax.data.prepare import DataFiles
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.data.readers import read_numbered_cloze
from storygen_jax.data.split_corpus import Splits
from storygen_jax.data.splits import make_user_splits
from storygen_jax.data.story import StoryRecord
from storygen_jax.errors import require
from storygen_jax.text.tokenization import normalize_text
from storygen_jax.text.vocabulary import HuggingFaceTokenizer

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")


class PairEncoder:
    """Encodes a context and an ending for BERT.

    Attributes:
        separator: Token id of [SEP].
    """

    def __init__(self, pieces: Sequence[str], max_length: int, cased: bool = False) -> None:
        """Builds the tokenizer.

        Args:
            pieces: The word pieces, in order of ID.
            max_length: Maximum token count of a pair.
            cased: Whether to keep case and accents.
        """
        ids = {piece: index for index, piece in enumerate(pieces)}
        require(
            ids.keys() >= set(SPECIAL_TOKENS) and ids["[PAD]"] == 0,
            f"the judge's vocabulary must contain {', '.join(SPECIAL_TOKENS)}, with [PAD] at index 0",
        )
        import tokenizers

        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not cased)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        self._tokenizer = HuggingFaceTokenizer(tokenizer)
        self._max_length = max_length
        self._cls_id = ids["[CLS]"]
        self.separator = ids["[SEP]"]

    def __call__(self, context: str, ending: str) -> list[int]:
        """Returns the token ids of `[CLS] context [SEP] ending [SEP]`. Raises if they exceed `max_length`."""
        # Systems emit <unk> for out-of-vocabulary words; WriterForcing's judge also removes it.
        context_ids, ending_ids = (
            self._tokenizer.encode(normalize_text(text).replace("<unk>", " ")) for text in (context, ending)
        )
        token_ids = [self._cls_id, *context_ids, self.separator, *ending_ids, self.separator]
        require(
            len(token_ids) <= self._max_length,
            f'the story "{context[:40]} ..." has {len(token_ids):,} word pieces; '
            f"the judge's limit is {self._max_length:,}",
        )
        return token_ids


def build_word_pieces(stories: Iterable[StoryRecord], cased: bool) -> list[str]:
    """Returns a whole-word vocabulary of `stories`, for a judge that is trained from scratch."""
    text = " ".join(sentence for story in stories for sentence in story.sentences)
    return [*SPECIAL_TOKENS, *sorted(set(re.findall(r"\w+|[^\w\s]", text if cased else text.lower())))]


def read_choices(files: DataFiles, settings: DataSettings) -> Splits:
    """Reads the judge's training and validation stories.

    Args:
        files: Data files. Without validation files, the validation split is held out from the data.
        settings: `negatives` is the source of the incorrect endings: "wrong" for the Story Cloze
            alternative, or "random" for the ending of another training story.

    Returns:
        Splits in which the last two sentences of a story are its correct and incorrect endings.
    """
    require(not files.test, "the judge takes no --test; evaluate it with `storygen judge --data`")
    if settings.negatives == "wrong":
        require(not files.columns, "--column does not apply to Story Cloze files, whose columns are fixed")
        train, validation = (
            [story for path in paths for story in read_cloze_choices(path, files.encoding)]
            for paths in (files.data, files.validation)
        )
        return make_user_splits(train, validation, [], settings.split_seed)
    splits = files.load_splits("ending", settings)
    rng = np.random.default_rng(settings.split_seed)

    def append_random_endings(stories: Sequence[StoryRecord]) -> list[StoryRecord]:
        offsets = rng.integers(1, max(len(splits.train), 2), len(stories))
        negative_stories = [
            splits.train[(index + offset) % len(splits.train)] for index, offset in enumerate(offsets)
        ]
        return [
            StoryRecord("", (*story.sentences, negative_story.sentences[-1]))
            for story, negative_story in zip(stories, negative_stories, strict=True)
        ]

    train = append_random_endings(splits.train)
    validation = append_random_endings(splits.validation)
    return Splits(train, validation, [], splits.method)


def read_cloze_choices(path: Path, encoding: str | None) -> list[StoryRecord]:
    """Reads each labelled Story Cloze item in `path` as (*context, correct ending, incorrect ending)."""
    items = read_numbered_cloze(path, encoding)
    stories = [
        StoryRecord(
            "",
            (*item.context, item.endings[item.label], item.endings[1 - item.label]),
            location=(path.name, line),
        )
        for line, item in items
        if item.label is not None
    ]
    require(
        len(stories) == len(items),
        f"{path} lacks the AnswerRightEnding of {len(items) - len(stories):,} item(s)",
    )
    return stories


def encode_choices(stories: Sequence[StoryRecord], encoder: PairEncoder) -> dict[str, RaggedArray]:
    """Encodes each story's context with each of its two endings.

    Args:
        stories: Stories whose last two sentences are the correct and the incorrect ending.
        encoder: Encodes one (context, ending) pair.

    Returns:
        Columns "right" and "wrong", each with one row of token ids per story.
    """
    return {
        name: RaggedArray.from_rows(
            [encoder(" ".join(story.sentences[:-2]), story.sentences[index]) for story in stories]
        )
        for name, index in (("right", -2), ("wrong", -1))
    }
