"""Tests the optional `outline`, `beats` and `passages` columns of story files."""

import dataclasses
import json

import pytest
from multitask_fixtures import MULTITASK

from storygen_jax.config.loading import load_config
from storygen_jax.config.schema import DataSettings
from storygen_jax.data.prepare import DataFiles, prepare_dataset
from storygen_jax.data.story import StoryRecord, hash_stories

FORMAT_1_HASH = "e01ad728f982d30768575d18aeede4b3daa0e939307d05d09d964a3a5568139c"


def test_story_hash_changes_only_if_outline_is_present():
    story = StoryRecord("Lost Cat", ("Tom had a cat.", "It ran away."))
    assert hash_stories([story], []) == FORMAT_1_HASH
    assert hash_stories([dataclasses.replace(story, outline="A cat runs.")], []) != FORMAT_1_HASH


def test_outline_column_is_encoded_and_blank_outline_is_extracted(tmp_path):
    path = tmp_path / "stories.csv"
    path.write_text(
        "title,outline,story\n"
        "Lost Cat,Tom ran.,Tom had a cat. It ran away.\n"
        "Rainy Day,,Mia walked home. Rain began.\n"
    )
    dataset = prepare_dataset(DataFiles([path], [path]), "story", DataSettings())
    provided, extracted = (
        dataset.codec.decode(dataset.train["outline"].get_row(i).tolist()) for i in range(2)
    )
    assert provided == "Tom ran."
    assert extracted in ("Mia walked home.", "Rain began.")


LABELLED_RECORD = {"title": "Lost Cat", "outline": "a pet escapes", "story": "Tom had a cat. The cat ran."}
UNLABELLED_RECORD = {"title": "Rainy Day", "story": "Rain began. Rain soaked Mia."}
PASSAGE_RECORD = {
    "title": "Race",
    "beats": ["Ana trains.", "She wins."],
    "passages": ["Go. Run. Rest.", "Yes."],
}


def prepare_records(tmp_path, records, settings=MULTITASK.data, parent_codec=None):
    path = tmp_path / "stories.jsonl"
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return prepare_dataset(DataFiles([path], [path]), "story", settings, parent_codec)


def decode_column(dataset, name):
    column = dataset.train[name]
    return [dataset.codec.decode(column.get_row(index).tolist()) for index in range(len(column))]


def test_outline_column_is_ignored_with_note_if_disabled(tmp_path):
    dataset = prepare_records(tmp_path, [LABELLED_RECORD], DataSettings(use_outline_column=False))
    assert decode_column(dataset, "outline") == ["Tom had a cat."]
    assert "The outline column is ignored" in "\n".join(dataset.report)


@pytest.mark.parametrize("config", ["latent", "separate", "planned", "skeleton"])
def test_only_paper_size_ignores_outline_column(config):
    values = [load_config(f"{config}:{size}").data.use_outline_column for size in ("tiny", "small", "paper")]
    assert values == [True, True, False]


def test_multitask_data_leaves_missing_outline_empty(tmp_path):
    dataset = prepare_records(tmp_path, [LABELLED_RECORD, UNLABELLED_RECORD])
    assert decode_column(dataset, "outline") == ["A pet escapes.", ""]
    assert "outlines: 1 from the outline column; 1 stories have none" in "\n".join(dataset.report)


def test_multitask_data_without_outlines_uses_sumbasic_unless_fine_tuning(tmp_path):
    dataset = prepare_records(tmp_path, [UNLABELLED_RECORD])
    assert decode_column(dataset, "outline") == ["Rain began."]
    assert dataset.codec.settings.outline == "none"
    fine_tuning_dataset = prepare_records(tmp_path, [UNLABELLED_RECORD], parent_codec=dataset.codec)
    assert decode_column(fine_tuning_dataset, "outline") == [""]
    assert fine_tuning_dataset.codec.longest["outline"] == dataset.codec.longest["outline"]


def test_beats_are_encoded_and_their_story_does_not_set_sentence_count(tmp_path):
    dataset = prepare_records(tmp_path, [LABELLED_RECORD, PASSAGE_RECORD])
    assert decode_column(dataset, "beats") == ["", "Ana trains. She wins."]
    assert decode_column(dataset, "story")[1] == "Go. Run. Rest. Yes."
    assert dataset.train["passage_lengths"].get_row(1).tolist() == [3, 1]
    assert dataset.codec.sentences == 2


@pytest.mark.parametrize(
    ("passages", "reason"), [(["Go."], "lists of equal length"), (["Go.", " "], "empty beat or passage")]
)
def test_record_with_invalid_passages_is_skipped(tmp_path, passages, reason):
    dataset = prepare_records(tmp_path, [LABELLED_RECORD, PASSAGE_RECORD | {"passages": passages}])
    assert len(dataset.train["story"]) == 1 and reason in "\n".join(dataset.report)
