import json
from dataclasses import replace

import pytest

from storygen_jax.data import splits
from storygen_jax.data.readers import SkippedRow
from storygen_jax.data.splits import SAMPLE_STORIES, compute_fingerprint, load_splits
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import TASKS
from storygen_jax.errors import StorygenError


def make_stories(numbers, title="A title"):
    """Returns stories that differ in their letters, since fingerprints ignore digits."""
    names = ["".join("abcdefghij"[int(digit)] for digit in str(number)) for number in numbers]
    return [StoryRecord(title, (f"Tom met {name}.", "They didn't stay.")) for name in names]


@pytest.fixture
def write_jsonl(tmp_path):
    def write_jsonl(stories, name="a"):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("\n".join(json.dumps({"title": s.title, "sentences": s.sentences}) for s in stories))
        return path

    return write_jsonl


def get_split_parts(result):
    return [result.train, result.validation, result.test]


@pytest.fixture
def rocstories(tmp_path, monkeypatch):
    """Returns a synthetic ROCStories of 1,000 rows. It has a duplicate row, as the original does."""
    stories = make_stories([*range(950), 850, *range(951, 1000)])
    (tmp_path / "hashes").write_bytes(b"".join(map(compute_fingerprint, stories[600:])))
    monkeypatch.setattr(splits, "FINGERPRINTS_PATH", tmp_path / "hashes")
    for task, size in (("story", 200), ("ending", 100)):
        protocol = replace(TASKS[task].protocol, train=1000 - 2 * size, held_out_size=size)
        monkeypatch.setitem(TASKS, task, replace(TASKS[task], protocol=protocol))
    return stories


def test_packaged_fingerprints_cover_held_out_rows():
    assert splits.FINGERPRINTS_PATH.stat().st_size == 19_632 * len(compute_fingerprint(make_stories([0])[0]))
    assert {spec.protocol.train + 2 * spec.protocol.held_out_size for spec in TASKS.values()} == {98_161}


def test_fingerprint_is_stable_and_depends_only_on_letters():
    assert compute_fingerprint(StoryRecord("A", ("Tom didn't go.", "Zoé had 2."))).hex() == "27e060257f"
    assert compute_fingerprint(StoryRecord("", ("tom did n't go . zo?? had",))).hex() == "27e060257f"


def test_rocstories_uses_published_split_for_each_task(write_jsonl, rocstories):
    story = load_splits("story", [write_jsonl(rocstories)])
    ending = load_splits("ending", [write_jsonl(rocstories)])
    assert (story.method, story.notes) == ("published (Plan-and-Write)", [])
    assert get_split_parts(story) == [rocstories[:600], rocstories[600:800], rocstories[800:]]
    assert ending.method == "published (Guan et al.)"
    assert get_split_parts(ending) == [rocstories[:800], rocstories[900:], rocstories[800:900]]


def test_file_order_and_extra_files_affect_only_training_split(write_jsonl, rocstories):
    extra = make_stories(range(2000, 2100))
    files = [
        write_jsonl(extra[:50], "a"),
        write_jsonl(rocstories[450:], "b"),
        write_jsonl(rocstories[:450], "c"),
        write_jsonl(extra[50:], "d"),
    ]
    result = load_splits("story", files)
    assert get_split_parts(result) == [
        extra[:50] + rocstories[450:600] + rocstories[:450] + extra[50:],
        rocstories[600:800],
        rocstories[800:],
    ]
    assert result.notes == ["700 training stories: 117% of the published 600."]


def test_published_split_tolerates_few_modified_or_missing_rows(write_jsonl, rocstories):
    rocstories[700:702] = make_stories([3000, 3001])
    result = load_splits("story", [write_jsonl(rocstories[:900] + rocstories[901:])])
    assert get_split_parts(result) == [
        rocstories[:600],
        rocstories[600:800],
        rocstories[800:900] + rocstories[901:],
    ]
    assert result.notes == ["Of the published held-out stories, 2 differ and 1 are absent."]


def test_duplicates_of_held_out_stories_are_excluded_from_training(write_jsonl, rocstories):
    result = load_splits("story", [write_jsonl(rocstories[700:701], "b"), write_jsonl(rocstories)])
    assert get_split_parts(result) == [rocstories[:600], rocstories[600:800], rocstories[800:]]
    assert result.skipped == [SkippedRow("b.jsonl", 1, "repeats a validation or test story")]


def test_non_matching_corpus_falls_back_to_seeded_split(write_jsonl, rocstories):
    modified = rocstories[:700] + make_stories(range(3000, 3010)) + rocstories[710:]
    for stories in (
        rocstories[:450],
        rocstories[:990],
        rocstories[600:],
        modified,
        make_stories(range(5000, 6000)),
    ):
        assert load_splits("story", [write_jsonl(stories)]).method.startswith("seeded")


@pytest.mark.parametrize("has_split_field", [True, False])
def test_vist_split_is_detected_from_split_field_or_filename(tmp_path, has_split_field):
    files = []
    for index, split in enumerate(["test", "train", "val"]):
        annotations = [
            [{"story_id": "1", "worker_arranged_photo_order": n, "original_text": f"{split} {n}."}]
            for n in range(5)
        ]
        files.append(tmp_path / (f"{index}.json" if has_split_field else f"{split}.story-in-sequence.json"))
        info = {"split": split} if has_split_field else {}
        files[-1].write_text(json.dumps({"info": info, "albums": [], "annotations": annotations}))
    result = load_splits("story", files)
    assert result.method == "published (VIST)"
    assert [story.title for (story,) in get_split_parts(result)] == ["train 0.", "val 0.", "test 0."]


def test_seeded_split_depends_on_seed_but_not_input_order(write_jsonl):
    stories = make_stories(range(100))
    result = load_splits("story", [write_jsonl(stories)])
    assert result.method == "seeded (seed 0, 80/10/10)"
    assert [len(part) for part in get_split_parts(result)] == [80, 10, 10]
    assert {story for part in get_split_parts(result) for story in part} == set(stories)
    assert load_splits("story", [write_jsonl(stories[::-1])]).test == result.test[::-1]
    assert load_splits("story", [write_jsonl(stories)], seed=1).test != result.test


def test_held_out_split_sizes_are_capped(write_jsonl, monkeypatch):
    monkeypatch.setattr(splits, "MAX_HELD_OUT_STORIES", 4)
    result = load_splits("story", [write_jsonl(make_stories(range(100)))])
    assert [len(part) for part in get_split_parts(result)] == [92, 4, 4]
    assert result.method == "seeded (seed 0, 4 each for validation and test)"


def test_duplicates_are_assigned_to_same_split(write_jsonl):
    stories = make_stories(range(50))
    uppercased = [
        StoryRecord("Other", tuple(sentence.upper() for sentence in story.sentences)) for story in stories
    ]
    for part in get_split_parts(load_splits("story", [write_jsonl(stories + uppercased)])):
        assert len({story.sentences[0].lower() for story in part}) * 2 == len(part)


def test_seeded_split_requires_three_distinct_stories(write_jsonl):
    stories = [StoryRecord("猫", (text,)) for text in ("一。", "二。", "三。")]
    assert [len(part) for part in get_split_parts(load_splits("story", [write_jsonl(stories)]))] == [1, 1, 1]
    with pytest.raises(StorygenError, match="at least 3 distinct usable stories; found 2"):
        load_splits("story", [write_jsonl(stories[:2] * 2)])


def test_user_splits_take_precedence_over_published_split(write_jsonl, rocstories):
    validation = make_stories([2000])
    test = make_stories([2001, 5])
    result = load_splits(
        "story", [write_jsonl(rocstories)], [write_jsonl(validation, "b")], [write_jsonl(test, "c")]
    )
    assert (result.method, get_split_parts(result)) == ("your own files", [rocstories, validation, test])
    assert "1 validation or test stories are also training stories" in result.notes[0]


def test_validation_or_test_file_can_be_omitted(write_jsonl):
    train = make_stories(range(20))
    held_out = make_stories([20])
    result = load_splits("story", [write_jsonl(train)], validation=[write_jsonl(held_out, "b")])
    assert get_split_parts(result) == [train, held_out, []]
    result = load_splits("story", [write_jsonl(train)], test=[write_jsonl(held_out, "b")])
    assert (len(result.train), len(result.validation), result.test) == (18, 2, held_out)


def test_untitled_corpus_uses_first_sentence_as_title(write_jsonl):
    stories = make_stories(range(3), title="")
    result = load_splits("story", [write_jsonl([*stories, StoryRecord("", ("Short.",))])])
    assert {story for (story,) in get_split_parts(result)} == {
        StoryRecord(s.sentences[0], s.sentences[1:]) for s in stories
    }
    assert result.skipped == [SkippedRow("a.jsonl", 4, "has only one sentence")]
    assert "first sentence" in result.notes[0]


def test_skipped_rows_depend_on_task(write_jsonl):
    path = write_jsonl(
        [*make_stories(range(3)), *make_stories([3], title=""), StoryRecord("Brief", ("Short.",))]
    )
    assert load_splits("story", [path]).skipped == [
        SkippedRow("a.jsonl", 4, "has no title, while other stories do")
    ]
    assert load_splits("ending", [path]).skipped == [SkippedRow("a.jsonl", 5, "has only one sentence")]


def test_split_without_usable_stories_raises(write_jsonl):
    with pytest.raises(StorygenError, match=r"No usable stories in b\.jsonl: line 1 has no title"):
        load_splits(
            "story", [write_jsonl(make_stories(range(3)))], [write_jsonl(make_stories([3], title=""), "b")]
        )
    with pytest.raises(StorygenError, match="--data"):
        load_splits("story", [])


def test_sample_stories_load_without_skipped_rows():
    result = load_splits("story", [SAMPLE_STORIES])
    assert len(result.train) > 100
    assert not result.skipped
