import math

import numpy as np
import pytest

from tests.tuner.data.samples.cases import TYPES
from tuner.data.accuracy.losses import measure
from tuner.data.accuracy.table import ELEMENTWISE
from tuner.data.elements import dtype_named

ZERO = dict.fromkeys(ELEMENTWISE, 0)
INF, NAN = math.inf, math.nan


def losses(actual, reference, dtype=np.float32, **tolerances):
    return measure(np.array(actual, dtype), np.array(reference, dtype), **tolerances)


def test_a_worked_example():
    expected = {"l0": 0.5, "l1": 2, "l2": 8, "lInf": 4, "cos": 0.4, "relL2": 0.8}
    assert losses([3, 0], [3, 4]) == pytest.approx(expected)


@pytest.mark.parametrize("noise", [1e-5, 0.1, 10])
def test_large_tensors_follow_the_definitions(noise):
    random = np.random.default_rng(0)
    reference = random.normal(size=(7, 10_001)).astype(np.float32)
    actual = (reference + noise * random.normal(size=reference.shape)).astype(np.float32)
    a, r = actual.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
    norm = np.linalg.norm
    expected = {
        "l0": np.mean(abs(a - r) > 1e-5 + 1e-5 * abs(r)),
        "l1": np.mean(abs(a - r)),
        "l2": np.mean((a - r) ** 2),
        "lInf": np.max(abs(a - r)),
        "cos": norm(a / norm(a) - r / norm(r)) ** 2 / 2,
        "relL2": norm(a - r) / norm(r),
    }
    assert measure(np.asfortranarray(actual), reference) == pytest.approx(expected, rel=1e-8, abs=0)


def test_l0_obeys_both_tolerances():
    assert losses([1.5, 110], [1, 100], atol=0.5, rtol=0)["l0"] == 0.5
    assert losses([1.5, 110], [1, 100], atol=0.5, rtol=0.1)["l0"] == 0


@pytest.mark.parametrize("special", [NAN, INF, -INF])
def test_a_value_that_is_not_finite_cannot_be_scored(special):
    assert losses([special, special], [1, 2]) is None
    assert losses([1, special], [special, 2]) is None


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_is_compared(dtype):
    same, other = ([1, 1], [1, 0 if dtype == "bool" else 2]) if dtype != "object" else (["a", "b"], ["a", "c"])
    assert losses(same, same, dtype_named(dtype)) == ZERO
    assert all(loss > 0 for loss in losses(same, other, dtype_named(dtype)).values())


@pytest.mark.parametrize(
    ("actual", "reference", "dtype", "gap"),
    [(2**62 + 1, 2**62, np.int64, 1), (2**64 - 3, 2**64 - 1, np.uint64, 2), (-(2**63), 2**63 - 1, np.int64, 2.0**64)],
)
def test_large_integers_are_exact(actual, reference, dtype, gap):
    found = losses([actual], [reference], dtype, atol=0, rtol=0)
    assert (found["lInf"], found["l0"]) == (gap, 1)


@pytest.mark.parametrize("values", [[0, 0], [], 7, [NAN, INF, -INF, 1], [1e-40, 3e38]])
def test_identical_tensors_score_zero(values):
    assert losses(values, values) == ZERO
    assert measure(np.array(values, np.float32), np.array(values, np.float32).astype(np.float64)) == ZERO


def test_an_infinite_reference_matches_only_itself():
    assert losses([5, 1], [INF, 1]) == dict.fromkeys(ELEMENTWISE, INF) | {"l0": 0.5}
    assert losses([-INF, 1], [INF, 1]) is None
    assert losses([INF, 3, 0], [INF, 3, 4])["cos"] == pytest.approx(0.4)


def test_zero_against_something_else():
    assert (losses([0, 0], [3, 4])["cos"], losses([0, 0], [3, 4])["relL2"]) == (1, 1)
    assert (losses([3, 4], [0, 0])["cos"], losses([3, 4], [0, 0])["relL2"]) == (1, INF)


@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1e300])
def test_relative_losses_hold_at_any_magnitude(scale):
    found = losses([3 * scale, 0], [3 * scale, 4 * scale], np.float64)
    assert (found["cos"], found["relL2"]) == pytest.approx((0.4, 0.8))
