"""Builds a codec and token arrays from story files, cached by file contents and settings."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from storygen_jax.config.schema import DataSettings, Task
from storygen_jax.data.files import MAX_FILE_BYTES
from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.data.limits import describe_exceeded_limit
from storygen_jax.data.ragged import Examples, RaggedArray
from storygen_jax.data.readers import SkippedRow, describe_skipped_rows
from storygen_jax.data.split_corpus import Splits
from storygen_jax.data.splits import load_splits
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import TASKS, TaskSpec, encode_beats, encode_stories
from storygen_jax.errors import StorygenError
from storygen_jax.storage import compute_sha256, get_cache_directory, write_atomically
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.tokenizers import learn_alphabet
from storygen_jax.text.vocabulary import PretrainedVocabulary, WordVocabulary, learn_vocabulary
from storygen_jax.tokens import EOS, SEP, UNK

_TOKENIZATION_SOURCES = sorted(
    file for package in ("data", "text") for file in (Path(__file__).parents[1] / package).glob("*.py")
)


@dataclass(frozen=True)
class DataFiles:
    """The story files of a corpus.

    Attributes:
        data: Training files, or the whole corpus.
        validation: Files of an explicit validation split.
        test: Files of an explicit test split.
        encoding: Text encoding of all files.
        columns: Column name by field, for columns that do not have a common name.
    """

    data: Sequence[Path]
    validation: Sequence[Path] = ()
    test: Sequence[Path] = ()
    encoding: str | None = None
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def load_splits(self, task: Task, settings: DataSettings, allows_unsplit: bool = False) -> Splits:
        """Reads the files and splits their stories for `task`, as the data `settings` say."""
        splits = load_splits(
            task,
            self.data,
            self.validation,
            self.test,
            seed=settings.split_seed,
            allows_unsplit=allows_unsplit,
            encoding=self.encoding,
            columns=self.columns,
        )
        return splits if settings.use_outline_column else _remove_outlines(splits)


@dataclass(frozen=True)
class Dataset:
    """An encoded corpus.

    Attributes:
        codec: The codec, with the statistics of the training split.
        train: Training examples.
        validation: Validation examples.
        hash: SHA-256 of the stories and their split, independent of the file format.
        split: Description of how the split was made.
        report: Human-readable summary lines.
        fingerprints: The training and validation stories.
    """

    codec: Codec
    train: Examples
    validation: Examples
    hash: str
    split: str
    report: list[str]
    fingerprints: StoryFingerprints


def prepare_dataset(
    files: DataFiles, task: Task, settings: DataSettings, parent_codec: Codec | None = None
) -> Dataset:
    """Reads, splits and encodes a corpus, or loads the result from the cache.

    Args:
        files: The story files.
        task: Selects the split and the columns.
        settings: Vocabulary and preprocessing settings.
        parent_codec: Codec of the model being fine-tuned, whose vocabulary is kept.
    """
    if not all(map(_is_hashable, [*files.data, *files.validation, *files.test])):
        return _build_dataset(files.load_splits(task, settings), task, settings, parent_codec)
    path = get_cache_directory() / "tokens" / f"{_compute_cache_key(files, task, settings, parent_codec)}.npz"
    # The cache only saves time: if it cannot be read or written, the dataset is rebuilt.
    with suppress(Exception):
        return _read_cache(path)
    dataset = _build_dataset(files.load_splits(task, settings), task, settings, parent_codec)
    with suppress(OSError):
        _write_cache(path, dataset)
    return dataset


def _build_dataset(splits: Splits, task: Task, settings: DataSettings, parent_codec: Codec | None) -> Dataset:
    spec = TASKS[task]
    corpus_hash = splits.hash
    if settings.train_share < 1:
        splits = _subsample_training_split(splits, settings)
    codec = _build_codec(splits.train, spec, settings, parent_codec)
    encoding_codec = codec
    has_outlines = any(story.outline for story in splits.train)
    if settings.outline == "none" and not has_outlines and not _is_trained(parent_codec):
        # Without any outline, the planner would learn nothing.
        encoding_codec = dataclasses.replace(
            codec, settings=dataclasses.replace(settings, outline="sumbasic")
        )
    splits = remove_overlong_stories(splits, task, encoding_codec)
    train = encode_stories(splits.train, task, encoding_codec)
    validation = encode_stories(splits.validation, task, encoding_codec)
    codec = _add_statistics(codec, splits.train, train, spec, parent_codec)
    report = _format_report(splits, spec, codec, train, validation)
    if "outline" in train and (has_outlines or settings.outline == "none"):
        report.append(_describe_outlines(splits.train, encoding_codec.settings))
    if settings.outline == "none":
        train |= encode_beats(splits.train, codec)
        validation |= encode_beats(splits.validation, codec)
    return Dataset(
        codec, train, validation, corpus_hash, splits.method, report, splits.collect_fingerprints()
    )


def remove_overlong_stories(splits: Splits, task: Task, codec: Codec) -> Splits:
    """Returns `splits` with the stories that `codec` cannot encode for `task` moved to the skipped rows."""
    skipped = list(splits.skipped)
    train: list[StoryRecord] = []
    validation: list[StoryRecord] = []
    test: list[StoryRecord] = []
    for stories, kept in ((splits.train, train), (splits.validation, validation), (splits.test, test)):
        for story in stories:
            if story.location and (reason := describe_exceeded_limit(story, task, codec)):
                skipped.append(SkippedRow(*story.location, reason))
            else:
                kept.append(story)
    notes = splits.notes
    if splits.validation and not validation and len(train) > 1:
        validation.append(train.pop())
        notes = [*notes, "Every validation story is too long, so the last training story is held out."]
    if (splits.train and not train) or (splits.validation and not validation):
        row = skipped[-1]
        raise StorygenError(f"Too few usable stories in {row.source}: line {row.line} {row.reason}.")
    return dataclasses.replace(
        splits, train=train, validation=validation, test=test, skipped=skipped, notes=notes
    ).label_rows()


def _add_statistics(
    codec: Codec, stories: Sequence[StoryRecord], train: Examples, spec: TaskSpec, parent_codec: Codec | None
) -> Codec:
    """Returns `codec` with the token counts, lengths and sentence counts of the training split."""
    token_ids = np.concatenate([train[spec.source].values, train[spec.target].values])
    counts_V = np.bincount(token_ids, minlength=codec.vocabulary.size)
    # A story that is told in passages does not determine the length of one that is generated at once.
    indices = [index for index, story in enumerate(stories) if not story.beats] or list(range(len(stories)))
    sentence_counts = [len(stories[index].sentences) for index in indices]
    longest = {name: int(column.lengths[indices].max()) for name, column in train.items()}
    if spec.is_multi_sentence:
        sentence_ends = np.flatnonzero(np.isin(train[spec.target].values, (SEP, EOS)))
        longest["sentence"] = int(np.diff(sentence_ends, prepend=-1).max())
    if parent_codec and codec.settings.outline == "none":
        # The parent's planner and summarizer remain in use even if these stories have no outlines.
        longest = {name: max(length, parent_codec.longest.get(name, 0)) for name, length in longest.items()}
    return dataclasses.replace(
        codec,
        counts_V=counts_V + (parent_codec.counts_V if parent_codec else 0),
        longest=longest,
        sentences=sentence_counts[0] if len(set(sentence_counts)) == 1 else 0,
        fewest_sentences=int(np.quantile(sentence_counts, 0.25)),
    )


def _is_trained(codec: Codec | None) -> bool:
    return codec is not None and bool(codec.counts_V.any())


def _remove_outlines(splits: Splits) -> Splits:
    parts = [splits.train, splits.validation, splits.test]
    if not any(story.outline for part in parts for story in part):
        return splits
    splits = splits.map_stories(lambda story: dataclasses.replace(story, outline=""))
    note = "The outline column is ignored; set --config.data.use_outline_column=true to train on it."
    return dataclasses.replace(splits, notes=[*splits.notes, note])


def _describe_outlines(stories: Sequence[StoryRecord], settings: DataSettings) -> str:
    given_count = sum(bool(story.outline) for story in stories)
    missing_count = sum(not (story.outline or story.beats) for story in stories)
    description = f"outlines: {given_count:,} from the outline column"
    if not missing_count:
        return description
    if settings.outline == "none":
        return (
            f"{description}; {missing_count:,} stories have none, which `storygen summarize --input` can add"
        )
    return f"{description}, {missing_count:,} extracted by {settings.outline}"


def _subsample_training_split(splits: Splits, settings: DataSettings) -> Splits:
    # One permutation for every share, so that a smaller share is a subset of a larger one.
    order = np.random.default_rng(settings.split_seed).permutation(len(splits.train))
    indices = np.sort(order[: max(round(settings.train_share * len(order)), 1)])
    note = f"data.train_share keeps {len(indices):,} of the {len(order):,} training stories."
    return dataclasses.replace(splits, train=[splits.train[i] for i in indices], notes=[*splits.notes, note])


def _build_codec(
    stories: Sequence[StoryRecord], spec: TaskSpec, settings: DataSettings, parent_codec: Codec | None
) -> Codec:
    """Learns the casing and, without a parent, the vocabulary. The statistics are left empty."""
    texts = [sentence for story in stories for sentence in story.sentences]
    casing = Casing.from_sentences(texts)
    alphabet = learn_alphabet(texts) if settings.cased else ""
    if parent_codec:
        vocabulary = parent_codec.vocabulary
        # The spellings of a model that has been trained must not change.
        if isinstance(vocabulary, PretrainedVocabulary) and not (settings.cased or _is_trained(parent_codec)):
            vocabulary = vocabulary.with_names(casing.name_spellings)
        alphabet = "".join(sorted({*alphabet, *parent_codec.alphabet}))
        return Codec(
            settings,
            vocabulary,
            parent_codec.casing.merge(casing),
            alphabet=alphabet,
            context_length=parent_codec.context_length,
        )
    if spec.uses_title:
        texts += [text for story in stories for text in (story.title, story.outline, *story.beats)]
    split_units = Codec(settings, WordVocabulary([]), casing).tokenizer.split_units
    unit_counts = Counter(unit for text in texts for unit in split_units(text))
    return Codec(settings, learn_vocabulary(unit_counts, settings), casing, alphabet=alphabet)


def _format_report(
    splits: Splits, spec: TaskSpec, codec: Codec, train: Examples, validation: Examples
) -> list[str]:
    def compute_unknown_rate(examples: Examples) -> float:
        token_ids = np.concatenate([examples[spec.source].values, examples[spec.target].values])
        return float(np.mean(token_ids == UNK))

    lengths = ", ".join(
        f"{name} {column.lengths.mean():.1f} (at most {column.lengths.max()})"
        for name, column in train.items()
        if name in ("title", "outline", spec.source, spec.target)
    )
    return [
        *splits.file_notes,
        f"split: {splits.method}",
        *splits.notes,
        f"stories: {len(splits.train):,} train, {len(splits.validation):,} validation, "
        f"{len(splits.test):,} test",
        f"mean tokens: {lengths}",
        f"vocabulary: {codec.vocabulary.size:,} tokens; unknown-word rate "
        f"{compute_unknown_rate(train):.2%} in train, {compute_unknown_rate(validation):.2%} in validation",
        *describe_skipped_rows(splits.skipped),
    ]


def _is_hashable(path: Path) -> bool:
    """A pipe can be read only once, and a file above the readers' size limit should not be read at all."""
    return path.is_dir() or (path.is_file() and path.stat().st_size <= MAX_FILE_BYTES)


def _compute_cache_key(
    files: DataFiles, task: Task, settings: DataSettings, parent_codec: Codec | None
) -> str:
    def hash_path_contents(path: Path) -> list[tuple[str, str]]:
        paths = sorted(path.rglob("*")) if path.is_dir() else [path]
        return [(str(file.relative_to(path.parent)), hash_file(file)) for file in paths if file.is_file()]

    # The tokenization source code is part of the key, so an upgrade never reads stale tokens.
    source_hashes = list(map(hash_file, _TOKENIZATION_SOURCES))
    data_hashes = [
        list(map(hash_path_contents, paths)) for paths in (files.data, files.validation, files.test)
    ]
    parent = parent_codec and parent_codec.to_json()
    return compute_sha256(
        [source_hashes, data_hashes, files.encoding, dict(files.columns), task, vars(settings), parent]
    )


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_cache(path: Path, dataset: Dataset) -> None:
    metadata = [dataset.codec.to_json(), list(dataset.train), dataset.hash, dataset.split, dataset.report]
    arrays: dict[str, Any] = {"metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8)}
    arrays["fingerprints"] = np.frombuffer(dataset.fingerprints.to_bytes(), np.uint8)
    for split, examples in (("train", dataset.train), ("validation", dataset.validation)):
        for name, column in examples.items():
            arrays |= {f"{split}.{name}": column.values, f"{split}.{name}.offsets": column.offsets}
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays)


def _read_cache(path: Path) -> Dataset:
    with np.load(path) as arrays:
        codec, names, corpus_hash, method, report = json.loads(arrays["metadata"].tobytes())
        fingerprints = StoryFingerprints.from_bytes(arrays["fingerprints"].tobytes())
        train, validation = (
            {
                name: RaggedArray(arrays[f"{split}.{name}"], arrays[f"{split}.{name}.offsets"])
                for name in names
            }
            for split in ("train", "validation")
        )
    return Dataset(Codec.from_json(codec), train, validation, corpus_hash, method, report, fingerprints)
