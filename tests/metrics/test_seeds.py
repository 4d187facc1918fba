"""Tests the statistics over seeds against closed forms of Student's distribution."""

import math

import pytest

from storygen_jax.metrics.seeds import compute_margin_of_error, compute_t_test_p_value


def test_margin_of_error_uses_student_quantiles():
    assert compute_margin_of_error([1.0]) is None
    assert compute_margin_of_error([1.0, 3.0]) == pytest.approx(math.tan(0.475 * math.pi))


@pytest.mark.parametrize(
    ("values", "baseline", "expected"),
    [
        ([1.0], [2.0], None),
        ([1.0, 1.0], [1.0, 1.0], 1),
        ([1.0, 1.0], [2.0], 0),
        ([4.0, 6.0], [0.0, 2.0], 1 - math.sqrt(8 / 10)),  # t^2 = 8, with 2 degrees of freedom.
        ([4.0], [0.0, 2.0], 1 / 3),  # t^2 = 3, with 1 degree of freedom.
    ],
)
def test_t_test_p_value_matches_closed_form(values, baseline, expected):
    assert compute_t_test_p_value(values, baseline) == pytest.approx(expected)
