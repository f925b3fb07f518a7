"""Tests that expected results are stripped from test cases."""

import pytest

from counterturn.envs.benchmarks.colbench.backend import bare_call


@pytest.mark.parametrize(
    ("case", "call"),
    [
        ("sorted([4, 2]) == double([1, 2])", "double([1, 2])"),
        ("assert abs(double(2) - 4) < 1e-6", "double(2)"),
        ("double(1) == 2 and double(2) == 4", "double(1), double(2)"),
        ("[double(x) for x in (1, 2)]", "[double(x) for x in (1, 2)]"),
        ("sorted([4, 2])", None),
    ],
)
def test_no_expected_result_stays_in_a_case(case, call):
    assert bare_call(case, "def double(x):\n    return 2 * x") == call
