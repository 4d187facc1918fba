"""Tests explanations, their plots, and the HTML representation of results."""

import html
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from fixtures import CAUSAL, build_roles, make_random_batch

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.networks import causal

CONTEXT = "Xiomara had a cat. It hid under the old sofa."
MARKUP = "<script>alert(1)</script> $5 & $6"


@pytest.fixture(scope="module")
def model():
    return sg.load()


def test_omission_weight_equals_change_in_surprisal(model):
    title = "Lost keys"
    outline = "Tom searched the garden."
    text = "Tom lost his keys. He searched the garden."
    explanation = sg.explain(title, text, outline=outline, model=model)
    assert explanation.read == ["lost", "keys", "tom", "searched", "the", "garden", "."]
    assert explanation.parts == ["title"] * 2 + ["outline"] * 5

    def compute_surprisal_bits(outline):
        score = model.score(title, text, outline=outline)
        return -score.token_log_probabilities[score.tokens.index("▁garden")] / math.log(2)

    garden_index = explanation.words.index("garden")
    ablated_surprisal = compute_surprisal_bits("Tom searched the.")
    assert explanation.surprise[garden_index] == pytest.approx(compute_surprisal_bits(outline), abs=1e-3)
    assert explanation.weights[garden_index, 5] == pytest.approx(
        ablated_surprisal - compute_surprisal_bits(outline), abs=1e-3
    )
    assert explanation.weights[garden_index].argmax() == 5


def test_ending_explanation_has_word_level_attention_and_keyphrase_scores(model):
    explanation = sg.explain(CONTEXT, "Xiomara moved the sofa.", task="ending", model=model)
    assert explanation.method == "attention" and explanation.words == ["xiomara", "moved", "the", "sofa", "."]
    np.testing.assert_allclose(explanation.weights.sum(1), 1, rtol=1e-5)
    # RAKE scores "old sofa" 4, and each of the three single-word phrases 1.
    scores = {
        word: score
        for word, score in zip(explanation.read, explanation.keyphrase_scores, strict=True)
        if score
    }
    assert scores == pytest.approx(
        {"xiomara": 1 / 11, "cat": 1 / 11, "hid": 1 / 11, "old": 4 / 11, "sofa": 4 / 11}
    )
    assert explanation._repr_png_().startswith(b"\x89PNG")


def test_causal_attention_is_aligned_with_source_and_target(monkeypatch):
    def make_offset_attention(queries, memory, attention_mask):
        length = attention_mask.shape[-1]
        return np.broadcast_to(np.eye(length, k=-2), (len(queries), 2, 2, length, length))

    roles, variables = build_roles(CAUSAL)
    batch = make_random_batch(row_count=1)
    monkeypatch.setattr(causal, "compute_attention_weights", make_offset_attention)
    attention = roles["planner"].predict(variables, batch).attention_BxTxS[0]
    # Sequence layout: marker, three title words, marker, outline.
    assert np.argwhere(attention).tolist() == [[0, 1], [1, 2], [2, 3]]


def test_explain_command_escapes_markup_and_does_not_overwrite(tmp_path, capsys):
    command = [
        "explain",
        f"A {MARKUP}",
        "He paid $5 & left.",
        "--outline=He paid.",
        f"--output={tmp_path}/a.svg",
    ]
    assert main(command) == 0
    tags = {element.tag.rpartition("}")[2] for element in ElementTree.parse(tmp_path / "a.svg").iter()}
    assert "image" in tags and "script" not in tags
    assert main(command) == 1 and "exists already" in capsys.readouterr().err
    assert main([*command, f"--output={tmp_path}/a.txt"]) == 1 and ".png or .svg" in capsys.readouterr().err


def test_explain_rejects_text_over_word_limit(model):
    with pytest.raises(sg.StorygenError, match="at most 400 words"):
        sg.explain("He ran. " * 200, "He fell.", task="ending", model=model)


@pytest.mark.parametrize(
    "result",
    [
        sg.Story(MARKUP, MARKUP, MARKUP),
        sg.Ending(MARKUP, ["script"], MARKUP),
        sg.Score("", None, "", -1.0, None, 1, 0, 2.7, [MARKUP], [-1.0]),
    ],
)
def test_repr_html_escapes_markup(result):
    rendered = result._repr_html_()
    assert "<script" not in rendered and MARKUP in html.unescape(re.sub("<[^>]*>", "", rendered))


def test_keyphrase_highlighting_matches_whole_words_case_insensitively():
    ending = sg.Ending("Cat food, a cat and a catalog.", ["cat", "cat food"], "")
    assert ending.highlighted() == [
        ("Cat food", True),
        (", a ", False),
        ("cat", True),
        (" and a catalog.", False),
    ]
    assert sg.Ending("It is.", [], "").highlighted() == [("It is.", False)]
