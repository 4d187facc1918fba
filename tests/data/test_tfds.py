import json
import os
import socket
import subprocess
import sys

import pytest
from fixtures import requires_tfds

from storygen_jax.data.splits import load_splits
from storygen_jax.data.tfds import build_dataset
from storygen_jax.errors import StorygenError


@pytest.fixture(autouse=True)
def block_network(monkeypatch):
    network_calls = []

    def reject_network_call(*args, **kwargs):
        network_calls.append(args)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket.socket, "__init__", reject_network_call)
    monkeypatch.setattr(socket, "getaddrinfo", reject_network_call)
    monkeypatch.delenv("NO_GCE_CHECK", raising=False)
    yield
    assert "NO_GCE_CHECK" not in os.environ  # It would disable a VM's credentials for gs:// paths.
    assert not network_calls  # TFDS catches the OSError, so the calls are checked too.


def write_rocstories_files(directory):
    rows = [f"{n},Café {n},Ann saw {n}.,She left." for n in range(200)]
    rows[5:7] = ["5,Too,many,cells,here", "6,,No title.,None at all."]
    files = [directory / "stories.csv", directory / "stories.more.csv"]
    for path, part in zip(files, (rows[:150], rows[150:]), strict=True):
        path.write_text("\n".join(["storyid,storytitle,sentence1,sentence2", *part]), encoding="utf-8")
    return files


def write_vist_files(directory):
    files = [directory / f"{split}.story-in-sequence.json" for split in ("val", "train", "test")]
    for path in files:
        annotations = [
            [{"story_id": n // 5, "worker_arranged_photo_order": n % 5, "original_text": f"{path.stem} {n}"}]
            for n in range(12)
        ]
        path.write_text(json.dumps({"albums": [], "annotations": annotations}))
    return files


def write_cloze_files(directory):
    header = [f"InputSentence{n}" for n in (1, 2, 3, 4)] + [f"RandomFifthSentenceQuiz{n}" for n in (1, 2)]
    rows = [f"Story {n}.,B.,C.,D.,Good.,Bad.,{('1', '2', '')[n % 3]}" for n in range(12)]
    (directory / "all.csv").write_text("\n".join([",".join([*header, "AnswerRightEnding"]), *rows]))
    return [directory / "all.csv"]


@requires_tfds
@pytest.mark.parametrize(
    ("name", "write_files"),
    [("roc_stories", write_rocstories_files), ("vist", write_vist_files), ("story_cloze", write_cloze_files)],
)
def test_tfds_directory_yields_same_splits_as_source_files(tmp_path, capsys, name, write_files):
    files = write_files(tmp_path)
    directory = build_dataset(name, files, tmp_path / "tfds")
    assert directory == tmp_path / "tfds" / name / "1.0.0"
    assert capsys.readouterr().out == ""
    moved_directory = directory.rename(tmp_path / "moved")
    for task in ("story", "ending"):
        assert load_splits(task, [moved_directory]) == load_splits(task, files)


@requires_tfds
def test_tfds_api_reads_records_in_file_order(tmp_path):
    directory = build_dataset("roc_stories", write_rocstories_files(tmp_path), tmp_path)
    import tensorflow_datasets as tfds

    records = tfds.builder_from_directory(directory).as_data_source("stories_")
    assert [record["title"].decode() for record in records] == [f"Café {n}" for n in range(150, 200)]


@requires_tfds
def test_tfds_directory_is_reused_only_for_identical_stories(tmp_path):
    files = write_rocstories_files(tmp_path)
    directory = build_dataset("roc_stories", files, tmp_path)
    assert build_dataset("roc_stories", files, tmp_path) == directory
    files[0].write_bytes(files[0].read_bytes().replace(b"Ann", b"Eve"))
    with pytest.raises(StorygenError, match="built from other files"):
        build_dataset("roc_stories", files, tmp_path)


@requires_tfds
def test_unwritable_corrupt_or_incomplete_directory_raises(tmp_path):
    files = write_cloze_files(tmp_path)
    with pytest.raises(StorygenError, match="Can't write"):
        build_dataset("story_cloze", files, files[0])
    directory = build_dataset("story_cloze", files, tmp_path)
    next(directory.glob("*.array_record*")).write_bytes(b"truncated")
    with pytest.raises(StorygenError, match="is corrupt"):
        load_splits("ending", [directory])
    next(directory.glob("*.array_record*")).unlink()
    with pytest.raises(StorygenError, match="no ArrayRecord files"):
        load_splits("ending", [directory])


@requires_tfds
def test_external_dataset_with_story_features_keeps_its_splits(tmp_path):
    from storygen_jax.data.tfds import _import_tfds

    tfds = _import_tfds()

    class Fables(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        code_path = None

        def _info(self):
            features = {"Title": tfds.features.Text(), "text": tfds.features.Text()}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {name: self._generate_examples(name) for name in ("train", "validation", "test")}

        def _generate_examples(self, name):
            yield 0, {"Title": f"Café {name}", "text": f"A fox ran. It was in {name}."}

    builder = Fables(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    splits = load_splits("story", [builder.data_dir])
    assert splits.method == "the TFDS dataset's own"
    for name in ("train", "validation", "test"):
        [story] = getattr(splits, name)
        assert (story.title, story.sentences) == (f"Café {name}", ("A fox ran.", f"It was in {name}."))


@requires_tfds
def test_missing_array_record_disables_only_tfds(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    files = write_rocstories_files(tmp_path)
    assert load_splits("story", files).train
    with pytest.raises(StorygenError, match="require array-record"):
        build_dataset("roc_stories", files, tmp_path)


def test_reading_stories_does_not_import_tfds():
    code = "import sys, storygen_jax.data.splits; sys.exit('tensorflow_datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
