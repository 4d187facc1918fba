import json
import math
import random
import subprocess
import sys

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from storygen_jax.errors import StorygenError
from storygen_jax.metrics import score_texts
from storygen_jax.metrics.rouge import compute_lcs_length


def score_without_meteor(outputs, references=None, task="story", **options):
    return score_texts(outputs, outputs if references is None else references, task, meteor=False, **options)


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        ("the cat was sat on the mat", "the cat sat on the mat", [85.71, 75.59, 48.89, 93.61]),
        (
            "Tom went to the store and bought milk.",
            "Tom drove to the shop to buy some milk.",
            [49.71, 33.35, 0.00, 52.14],
        ),
    ],
)
def test_overlap_scores_match_pycocoevalcap(output, reference, expected):
    scores = score_without_meteor([output], [reference])
    assert [scores[key] for key in ("bleu1", "bleu2", "bleu4", "rouge_l")] == approx(expected, abs=0.005)


def test_bleu_sums_counts_and_rouge_averages_items():
    scores = score_without_meteor(["a b c", "x"], ["a b c", "y z"])
    assert scores["bleu1"] == approx(100 * math.exp(1 - 5 / 4) * 3 / 4)
    assert scores["rouge_l"] == approx(50)
    assert (scores["length"], scores["reference_length"], scores["count"]) == (2, 2.5, 2)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_bleu_matches_sacrebleu_corpus_score(order):
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcd", k=rng.randrange(12))) for _ in range(100)]
    outputs = texts[:50]
    references = texts[50:]
    bleu = sacrebleu.BLEU(tokenize="none", smooth_method="none", max_ngram_order=order)
    assert score_without_meteor(outputs, references)[f"bleu{order}"] == approx(
        bleu.corpus_score(outputs, [references]).score
    )


def test_outputs_equal_to_references_score_exactly_100():
    scores = score_without_meteor(["Tom ran home at once."])
    assert [scores[key] for key in ("bleu1", "bleu2", "bleu4", "rouge_l")] == [100] * 4


def compute_reference_lcs_length(first, second):
    table = [[0] * (len(second) + 1) for _ in range(len(first) + 1)]
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            table[i + 1][j + 1] = table[i][j] + 1 if a == b else max(table[i][j + 1], table[i + 1][j])
    return table[-1][-1]


@given(st.text("abcd"), st.text("abce"), st.sampled_from([1, 9]))
def test_bit_parallel_lcs_matches_dynamic_programming(first, second, repeat_count):
    first *= repeat_count  # Often longer than a machine word.
    assert compute_lcs_length(list(first), list(second)) == compute_reference_lcs_length(first, second)


@pytest.mark.parametrize(
    ("text", "task", "length"),
    [
        ("Tom didn’t go.", "story", 5),
        ("Tom didn’t go.", "ending", 4),
        ("tom did n't go .", "story", 5),
        ("<unk> met <UNK>'s <unk><unk>.", "story", 7),
        ("<unk> left.", "ending", 3),
    ],
)
def test_token_count_depends_on_task(text, task, length):
    assert score_without_meteor([text], task=task)["length"] == length


def test_scores_are_invariant_to_case_spacing_and_quote_style():
    assert score_without_meteor(["TOM said,\n“I can’t.”"], ['tom said , " i ca n\'t . "'])["bleu4"] == 100


def test_distinct_n_is_corpus_level_and_no_ngram_spans_two_outputs():
    scores = score_without_meteor(["a b a b", "a b a"])
    assert [scores[f"dist{n}"] for n in (1, 2, 3)] == approx([2 / 7, 2 / 5, 2 / 3])


def test_repeated_trigrams_are_counted_within_each_story():
    # The first has abc bca cab abc. The second repeats only the first story.
    assert score_without_meteor(["a b c a b c", "a b c"])["repeated_trigrams"] == approx((1 / 4 + 0) / 2)


def test_inter_and_intra_story_repetition_match_expected():
    scores = score_without_meteor(["Tom ran home. Tom ran home. Sue ran home.", "Tom ran home."])
    assert scores["sentences"] == 2
    # Eight trigrams, of which three differ: "tom ran home", "ran home ." and "sue ran home".
    assert scores["inter_story_repetition"] == approx(5 / 8)
    # The second sentence repeats all of the first, and the third half of each.
    assert scores["intra_story_repetition"] == approx(((0 + 1 + 1 / 2) / 3 + 0) / 2)


def test_title_use_requires_exact_content_word_match():
    stories = ["Tom's DOG ran.", "The catalog came.", "It was there.", "Sue slept."]
    assert score_without_meteor(stories, sources=["The dog", "The cat", "It", ""])["title_use"] == 1 / 4


def test_copied_trigram_rate_is_corpus_level_and_uses_paired_context():
    endings = ["He ran home fast.", "Sue sat down"]
    contexts = ["Sue sat down. He ran home.", "He ran home fast."]
    assert score_without_meteor(endings, task="ending", sources=contexts)["copied_trigrams"] == 1 / 4


def test_keys_depend_on_the_task_and_the_sources():
    common_keys = {"bleu1", "bleu2", "bleu4", "rouge_l", "meteor", "dist1", "dist2", "dist3"}
    common_keys |= {"length", "reference_length", "count", "provenance"}
    story_keys = common_keys | {
        "repeated_trigrams",
        "inter_story_repetition",
        "intra_story_repetition",
        "sentences",
    }
    assert set(score_without_meteor(["a"], task="ending")) == common_keys
    assert set(score_without_meteor(["a"], task="ending", sources=["a"])) == common_keys | {"copied_trigrams"}
    assert set(score_without_meteor(["a"])) == story_keys
    assert set(score_without_meteor(["a"], sources=["a"])) == story_keys | {"title_use"}


@pytest.mark.parametrize("task", ["story", "ending"])
@pytest.mark.parametrize("references", [["Tom ran.", "Sue sat."], ["", ""]])
def test_empty_outputs_score_zero(task, references):
    scores = score_without_meteor(["", " \n"], references, task, sources=["Tom", ""])
    excluded_keys = {"meteor", "reference_length", "count", "provenance"}
    assert {value for key, value in scores.items() if key not in excluded_keys} == {0}


@given(st.text(), st.text(), st.sampled_from(["story", "ending"]))
def test_scores_serialize_to_strict_json_for_any_text(output, reference, task):
    scores = score_without_meteor([output], [reference], task, sources=[reference])
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


def test_provenance_records_hashes_tokenization_and_tools():
    provenance = score_without_meteor(["abc"], [""], "ending")["provenance"]
    # From `echo abc | sha256sum` and `echo | sha256sum`.
    assert provenance["outputs_sha256"].startswith("edeaaff3f1774ad2")
    assert provenance["references_sha256"].startswith("01ba4719c80b6fe9")
    assert "contractions whole" in provenance["tokenisation"]
    assert f"sacrebleu {sacrebleu.__version__}" in provenance["tools"]["bleu"]
    assert provenance["tools"]["meteor"] == "not computed: turned off"


@pytest.mark.parametrize(
    ("outputs", "references", "sources", "message"),
    [
        (["a", "b"], ["a"], None, "outputs: 2, references: 1"),
        (["a"], ["a"], [], "sources: 0"),
        ([], [], None, "nothing to score"),
    ],
)
def test_mismatched_text_counts_raise_error(outputs, references, sources, message):
    with pytest.raises(StorygenError, match=message):
        score_without_meteor(outputs, references, sources=sources)


def test_importing_metrics_does_not_load_jax_sacrebleu_or_nltk():
    code = "import sys, storygen_jax.metrics; assert not {'jax', 'sacrebleu', 'nltk'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("placeholder", ["[male]", "[FEMALE]", "[ location ]", "<unk>", "[person_1]"])
@pytest.mark.parametrize("task", ["story", "ending"])
def test_placeholder_is_one_token(placeholder, task):
    scores = score_without_meteor([f"{placeholder} swam ."], [f"{placeholder} drove away ."], task)
    assert (scores["length"], scores["bleu2"]) == (3, 0)


@pytest.mark.parametrize(
    ("tokenized", "raw"),
    [
        ("she did n't win , but tom 's dog was n't sad .", "She didn't win, but Tom's dog wasn't sad."),
        ("i can ' t , and we ' re late .", "I can't, and we're late."),
        ("she didn &apos;t say &quot; well @-@ done &quot; .", 'She didn\'t say "well-done".'),
        ("`` i 'm gon na go , '' he said -LRB- twice -RRB- .", '"I\'m gonna go," he said (twice).'),
        ("her parents ' dog heard ' sit ' at 5 o ' clock .", "Her parents' dog heard 'sit' at 5 o'clock."),
        ("<s> [male] 's dog ran . <eos> it hid . </s> <pad>", "[male]'s dog ran. It hid."),
    ],
)
@pytest.mark.parametrize("task", ["story", "ending"])
def test_pre_tokenized_text_scores_like_raw_text(tokenized, raw, task):
    assert score_without_meteor([tokenized], [raw], task)["rouge_l"] == approx(100)


def test_multi_reference_scores_match_sacrebleu_and_pycocoevalcap_formula():
    outputs = ["a b c d", "x y z w v"]
    reference_sets = [["a b", "x y z w"], ["a q b c q q d q", "y z w v u t"]]
    scores = score_without_meteor(outputs, list(zip(*reference_sets, strict=True)))
    bleu = sacrebleu.BLEU(tokenize="none", smooth_method="none")
    assert scores["bleu4"] == approx(bleu.corpus_score(outputs, reference_sets).score)
    # Item 1 takes its precision from one reference and its recall from the other. Item 2 has P 0.8, R 1.
    assert scores["rouge_l"] == approx(50 * (1 + 2.44 * 0.8 / (1 + 1.44 * 0.8)))


def test_blank_alternative_reference_does_not_cancel_brevity_penalty():
    assert score_without_meteor(["a"], [["a b c", ""]])["bleu1"] == approx(100 * math.exp(-2))


def test_single_string_is_one_item():
    expected = score_without_meteor(["the dog ran home."], ["the cat ran home."], "ending")
    assert score_without_meteor("the dog ran home.", "the cat ran home.", "ending") == expected
    assert score_without_meteor("a b", ["c", "a b"])["rouge_l"] == 100


@pytest.mark.parametrize(
    ("outputs", "references", "message"),
    [
        ([["a", "b"]], ["a"], r"outputs\[0\] must be a string, got list"),
        (["a"], [None], r"references\[0\] must be a string or a list, got NoneType"),
        (["a"], [[]], r"references\[0\] is empty"),
        ({"id": "a"}, ["a"], "outputs must be a string or a list, got dict"),
    ],
)
def test_invalid_argument_types_raise_error(outputs, references, message):
    with pytest.raises(StorygenError, match=message):
        score_without_meteor(outputs, references)
