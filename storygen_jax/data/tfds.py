"""Builds the three corpora as TensorFlow Datasets from local files, without TensorFlow or network access.

Each file becomes one TFDS split, in order. `load_splits` makes the training, validation and test splits,
because the published split of ROCStories depends on the task.
"""

import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import astuple, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np

from storygen_jax.data.formats import Table
from storygen_jax.data.readers import (
    STORY_SCHEMA,
    ClozeItem,
    SkippedRow,
    StoryEntry,
    make_cloze_entry,
    parse_story,
    read_entries,
    read_numbered_cloze,
)
from storygen_jax.data.records import map_tables
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tables import TableRow, convert_scalars
from storygen_jax.errors import StorygenError, require
from storygen_jax.storage import compute_sha256, is_remote_path

DatasetName = Literal["roc_stories", "vist", "story_cloze"]
Record = dict[str, Any]

VERSION = "1.0.0"
DESCRIPTIONS: dict[DatasetName, str] = {
    "roc_stories": "ROCStories (Mostafazadeh et al. 2016): titled five-sentence stories.",
    "vist": "The text of VIST's stories in sequence (Huang et al. 2016).",
    "story_cloze": "The Story Cloze Test (Mostafazadeh et al. 2016, Sharma et al. 2018).",
}


def build_dataset(
    name: DatasetName,
    files: Sequence[Path],
    data_dir: str | Path,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Path:
    """Builds a TFDS dataset from local files, or reuses one that was built from the same files.

    Args:
        name: "roc_stories", "vist" or "story_cloze".
        files: Source files. Each becomes one TFDS split.
        data_dir: Local TFDS root directory.
        encoding: Text encoding of the files.
        columns: Column name by field, for columns that do not have a common name.

    Returns:
        The dataset's version directory, which `load_splits` accepts as data.
    """
    if name not in DESCRIPTIONS:
        raise StorygenError(f"Unknown dataset {name!r}; choose from {', '.join(DESCRIPTIONS)}.")
    if not files:
        raise StorygenError("No files to prepare: specify at least one with --data.")
    require(not is_remote_path(data_dir), f"a TFDS dataset requires a local --output, got {data_dir}")
    tfds = _import_tfds()

    splits: dict[str, list[Record]] = {}
    sources = []
    for path in map(Path, files):
        split = re.sub(r"[^a-z0-9]", "_", path.name.partition(".")[0].lower())
        while split in ("", "all", *splits):  # TFDS reserves "all".
            split += "_"
        splits[split], skipped = _read_file_records(name, path, encoding, columns)
        sources.append(
            {"file": path.name, "split": split, "sha256": compute_sha256(splits[split]), "skipped": skipped}
        )

    directory = Path(data_dir) / name / VERSION
    if directory.exists():
        if _read_source_metadata(directory) != sources:
            raise StorygenError(
                f"{directory} was built from other files; delete it or choose another --output."
            )
        return directory
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder = _make_builder_class(tfds, name, splits, sources)(
            data_dir=data_dir, file_format="array_record"
        )
        # TFDS would report a download on stdout and leave an empty downloads directory.
        with TemporaryDirectory() as temporary_directory, redirect_stdout(None):
            builder.download_and_prepare(download_dir=temporary_directory, download_config=download_config)
    except OSError as error:
        raise StorygenError(f"Can't write {directory}: {error.strerror or error}.") from None
    return directory


def is_tfds_directory(path: Path) -> bool:
    """Returns whether `path` is the version directory of a prepared TFDS dataset."""
    return (path / "dataset_info.json").is_file()


def read_dataset(directory: Path, columns: Mapping[str, str] | None = None) -> list[StoryEntry | SkippedRow]:
    """Reads the stories and skipped rows of a TFDS dataset.

    Args:
        directory: Output of `build_dataset`, or an external ArrayRecord dataset whose features are
            named like the columns of a story table.
        columns: Feature name by field, for an external dataset.
    """
    sources = _read_source_metadata(directory)
    tfds = _import_tfds()
    entries: list[StoryEntry | SkippedRow] = []

    def read_split_records(split: str) -> list[Record]:
        data_source = builder.as_data_source(split)
        return data_source.__getitems__(range(len(data_source)))  # Much faster than one read per record.

    require(
        any(directory.glob("*.array_record*")),
        f"{directory} has no ArrayRecord files; prepare it with file_format='array_record'.",
    )
    try:
        builder = tfds.builder_from_directory(directory)
        for source in sources:
            entries += [
                _convert_record_to_entry(record, source["file"])
                for record in read_split_records(source["split"])
            ]
            entries += [SkippedRow(*row) for row in source["skipped"]]
        for split in [] if sources else builder.info.splits:
            entries += _convert_external_records(read_split_records(split), split, columns)
    except StorygenError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise StorygenError(f"{directory} is corrupt ({error}); delete it and prepare it again.") from None
    return entries


def _import_tfds() -> Any:
    """Imports TFDS with all cloud storage and community index lookups disabled."""
    for module_name in ("tensorflow_datasets", "array_record"):
        if importlib.util.find_spec(module_name) is None:
            reason = (
                "is not installed on Python 3.15 or later, where array-record and dm-tree have no wheels; "
                "use Python 3.14, or"
                if sys.version_info >= (3, 15)
                else "is not installed;"
            )
            raise StorygenError(
                f"TFDS datasets require {module_name.replace('_', '-')}, which {reason} "
                "pass the source files to --data without --tfds."
            )
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _make_builder_class(
    tfds: Any, dataset_name: DatasetName, splits: dict[str, list[Record]], sources: list[Record]
) -> Any:
    """Returns a TFDS builder class that writes `splits` and stores `sources` as metadata."""
    text_sequence = tfds.features.Sequence(tfds.features.Text())
    if dataset_name == "story_cloze":
        features = {
            "context": text_sequence,
            "endings": text_sequence,
            "label": tfds.features.ClassLabel(num_classes=2),
        }
    else:
        features = {
            "title": tfds.features.Text(),
            "sentences": text_sequence,
            "official_split": tfds.features.Text(),
        }

    with tfds.core.registered.skip_registration():  # TFDS already registers a story_cloze.

        class Builder(tfds.core.GeneratorBasedBuilder):
            name = dataset_name
            VERSION = tfds.core.Version(VERSION)
            code_path = None  # Resolving it needs importlib_resources, which TFDS does not install.

            def _info(self) -> Any:
                return tfds.core.DatasetInfo(
                    builder=self,
                    description=DESCRIPTIONS[dataset_name],
                    features=tfds.features.FeaturesDict({**features, "line": np.int64}),
                    metadata=tfds.core.MetadataDict(sources=sources),
                    disable_shuffling=True,
                )

            def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, Record]]]:
                return {split: self._generate_examples(records) for split, records in splits.items()}

            def _generate_examples(self, records: list[Record]) -> Iterator[tuple[int, Record]]:
                yield from enumerate(records)  # Only integer keys preserve the order.

    return Builder


def _read_file_records(
    name: DatasetName, path: Path, encoding: str | None, columns: Mapping[str, str] | None
) -> tuple[list[Record], list[list[Any]]]:
    """Returns the TFDS records and the skipped rows of one source file."""
    if name == "story_cloze":
        require(not columns, "--column does not apply to Story Cloze files, whose columns are fixed")
        return [_make_cloze_record(item, line) for line, item in read_numbered_cloze(path, encoding)], []
    entries = read_entries(path, encoding, columns)
    records = [_make_story_record(entry) for entry in entries if isinstance(entry, StoryEntry)]
    skipped = [entry for entry in entries if isinstance(entry, SkippedRow)]
    if not records:
        raise StorygenError(f"No usable stories in {path}: line {skipped[0].line} {skipped[0].reason}.")
    return records, [list(astuple(row)) for row in skipped]


def _make_story_record(entry: StoryEntry) -> Record:
    title = entry.story.title
    sentences = list(entry.story.sentences)
    return {"title": title, "sentences": sentences, "official_split": entry.split, "line": entry.line}


def _make_cloze_record(item: ClozeItem, line: int) -> Record:
    label = -1 if item.label is None else item.label
    return {"context": list(item.context), "endings": list(item.endings), "label": label, "line": line}


def _convert_record_to_entry(record: Record, source: str) -> StoryEntry | SkippedRow:
    line = int(record["line"])
    if "label" in record:
        first_ending, second_ending = map(bytes.decode, record["endings"])
        label = None if record["label"] < 0 else int(record["label"])
        item = ClozeItem(tuple(map(bytes.decode, record["context"])), (first_ending, second_ending), label)
        return make_cloze_entry(item, source, line)
    story = StoryRecord(
        record["title"].decode(), tuple(map(bytes.decode, record["sentences"])), location=(source, line)
    )
    return StoryEntry(story, source, line, record["official_split"].decode())


def _convert_external_records(
    records: Sequence[Record], split: str, columns: Mapping[str, str] | None
) -> list[StoryEntry | SkippedRow]:
    rows = [TableRow(line, convert_scalars(record)) for line, record in enumerate(records, 1)]
    record_file = map_tables([Table(split, rows)], replace(STORY_SCHEMA, columns=columns or {}))
    entries = map(parse_story, record_file.records)
    return [replace(entry, split=split) if isinstance(entry, StoryEntry) else entry for entry in entries]


def _read_source_metadata(directory: Path) -> list[Record]:
    """Returns the source file list that `build_dataset` saved, or [] for an external dataset."""
    try:
        return json.loads((directory / "metadata.json").read_bytes())["sources"]
    except (OSError, ValueError, KeyError):
        return []
