import pytest

from storygen_jax.errors import StorygenError
from storygen_jax.metrics import outline_faithfulness

STORY = "Tom lost his dog. He searched the park. The dog was in the park with Sue."


def test_closest_sentence_is_excluded_per_outline():
    scores = outline_faithfulness(
        ["The dog"],
        # tom, searched, dark, park; the second sentence has two.
        ["Tom searched the dark park for the dog."],
        [STORY],
        ["Sue walks a dog."],  # sue, walks; the third sentence has one.
    )
    assert scores == {
        "outline_paste_rate": 0,
        "faithfulness": 3 / 4,
        "faithfulness_without_closest": 2 / 4,
        "faithfulness_other": 1 / 2,
        "faithfulness_other_without_closest": 0,
    }


def test_copied_outline_scores_zero_and_counts_as_pasted():
    scores = outline_faithfulness(
        ["Lunch"], ["Ann baked bread."], [f"{STORY} Ann baked bread."], ["Ann ate."]
    )
    assert (scores["faithfulness"], scores["faithfulness_without_closest"]) == (0, 0)
    assert scores["outline_paste_rate"] == 1


def test_paste_rate_counts_stories_and_recall_uses_remaining_sentences():
    stories = [
        "Ann baked bread. Ann bakes bread daily. The bread burned.",  # Two copies; "bread" remains.
        "Ann was hungry. She baked bread.",  # At most two of three words in a sentence.
        "Sue slept.",
        "Sue woke.",
    ]
    scores = outline_faithfulness([""] * 4, ["Ann baked bread."] * 4, stories, ["Tom ran."] * 4)
    assert scores["outline_paste_rate"] == 1 / 4
    assert scores["faithfulness"] == pytest.approx((1 / 3 + 1 + 0 + 0) / 4)


def test_outlines_are_weighted_equally_and_words_are_deduplicated():
    outlines = ["Tom searched", "park park park cake moon pie"]
    assert outline_faithfulness(["", ""], outlines, [STORY] * 2, outlines)["faithfulness"] == (1 + 1 / 4) / 2


def test_outlines_without_non_title_content_words_are_skipped():
    scores = outline_faithfulness(
        ["Dog"] * 2, ["It was the dog.", "Tom searched."], [STORY] * 2, ["", "<unk> !"]
    )
    assert scores["faithfulness"] == 1
    assert scores["faithfulness_other"] is scores["faithfulness_other_without_closest"] is None


def test_an_empty_story_scores_zero():
    assert set(outline_faithfulness(["Dog"], ["Tom ran."], [""], ["Sue sat."]).values()) == {0}


def test_mismatched_text_counts_raise_error():
    with pytest.raises(StorygenError, match="other_outlines: 0"):
        outline_faithfulness(["Dog"], ["Tom ran."], [STORY], [])
