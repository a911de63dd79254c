import numpy as np
import pytest

from tuner.data.accuracy.caches import cache_losses

PAST = (2, 3, 5, 16)


@pytest.mark.parametrize("scale", [1, 1e-22, 1e18])
@pytest.mark.parametrize("noise", [1e-6, 1e-2, 3])
@pytest.mark.parametrize("changed_from", [0, 5])
def test_a_float32_cache_has_the_losses_that_doubles_give(scale, noise, changed_from):
    random = np.random.default_rng(0)
    reference = (scale * random.normal(size=(2, 3, 7, 16))).astype(np.float32)
    actual = reference.copy()
    actual[:, :, changed_from:] += scale * noise * random.normal(size=(2, 3, 7 - changed_from, 16))
    with np.errstate(all="ignore"):
        quick = cache_losses(actual, reference, [PAST], 1e-5, 1e-5)
        exact = cache_losses(actual.astype(np.float64), reference.astype(np.float64), [PAST], 1e-5, 1e-5)
    assert exact["relL2"] > 0
    assert quick == pytest.approx(exact, rel=5e-3 if noise < 1e-5 else 1e-5, abs=0)


@pytest.mark.parametrize("position", [0, 6])
def test_a_nan_that_the_reference_lacks_has_no_loss(position):
    reference = np.ones((2, 3, 7, 16), np.float32)
    actual = reference.copy()
    actual[1, 2, position, 3] = np.nan
    with np.errstate(all="ignore"):
        assert cache_losses(actual, reference, [PAST], 1e-5, 1e-5) is None
