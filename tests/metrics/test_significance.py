import json

import pytest
from pytest import approx

from storygen_jax.errors import StorygenError
from storygen_jax.metrics import paired_bootstrap, score_texts

CORRECT = "tom ran home today"
INCORRECT = "sue sat down there"


def compare_systems(outputs, baseline, **options):
    return paired_bootstrap(outputs, baseline, [CORRECT] * len(outputs), "story", meteor=False, **options)


def test_identical_systems_are_not_significant():
    outputs = [CORRECT, INCORRECT, "tom ran", "", "home today tom"] * 5
    expected = {"difference": 0, "low": 0, "high": 0, "p_value": 1}
    assert compare_systems(outputs, outputs) == dict.fromkeys(
        ["bleu1", "bleu2", "bleu4", "rouge_l"], expected
    )


def test_higher_score_on_every_item_gives_minimum_p_value():
    results = json.loads(json.dumps(compare_systems([CORRECT] * 20, [INCORRECT] * 20, samples=199)))
    for result in results.values():
        assert result == approx({"difference": 100, "low": 100, "high": 100, "p_value": 2 / 200})


def test_confidence_interval_matches_binomial_interval():
    # Every metric is the percentage of correct items. The 95% interval of Binomial(100, 1/2) is [40, 60].
    for result in compare_systems([CORRECT, INCORRECT] * 50, [INCORRECT] * 100).values():
        assert result["difference"] == approx(50)
        assert (result["low"], result["high"]) == approx((40, 60), abs=1.5)


def test_scoring_with_a_baseline_adds_the_bootstrap_and_changes_no_score():
    outputs = [CORRECT, INCORRECT, "tom ran"] * 4
    baseline = [INCORRECT, "home today", ""] * 4
    without_baseline = score_texts(outputs, [CORRECT] * 12, "story", meteor=False)
    with_baseline = score_texts(outputs, [CORRECT] * 12, "story", baseline=baseline, meteor=False)
    assert with_baseline == without_baseline | {"significance": compare_systems(outputs, baseline)}


def test_resamples_are_paired():
    # Only two items differ, and a resample ties when it draws neither: 0.98 ** 100 of the time.
    shared = [CORRECT, INCORRECT] * 49
    result = compare_systems([CORRECT, CORRECT, *shared], [INCORRECT, INCORRECT, *shared], samples=2000)[
        "rouge_l"
    ]
    assert result["low"] == 0
    assert result["p_value"] == approx(2 * 0.98**100, abs=0.04)


def test_swapping_systems_negates_difference_and_interval():
    first = [CORRECT, CORRECT, INCORRECT] * 5
    second = [INCORRECT, "tom ran", CORRECT] * 5
    forward = compare_systems(first, second)["bleu2"]
    backward = compare_systems(second, first)["bleu2"]
    negated = {"difference": -forward["difference"], "low": -forward["high"], "high": -forward["low"]}
    assert backward == approx(forward | negated)


def test_resampling_is_deterministic_per_seed():
    systems = [CORRECT, INCORRECT, "tom ran"] * 5, ["home"] * 15
    first = compare_systems(*systems, samples=20)
    assert first == compare_systems(*systems, samples=20) != compare_systems(*systems, samples=20, seed=1)


@pytest.mark.parametrize(
    ("outputs", "baseline", "options", "message"),
    [
        ([CORRECT], [], {}, "baseline: 0"),
        ([], [], {}, "nothing to score"),
        ([CORRECT], [INCORRECT], {"samples": 0}, "samples >= 1"),
        ([CORRECT], [INCORRECT], {"seed": -1}, "seed >= 0"),
    ],
)
def test_invalid_bootstrap_arguments_raise_error(outputs, baseline, options, message):
    with pytest.raises(StorygenError, match=message):
        compare_systems(outputs, baseline, **options)
