"""How far a short time limit may thin the samples of a trial."""

import pytest

from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.result import Accuracy
from tuner.settings import Settings
from tuner.sweep.budget import effort_options
from tuner.sweep.rules.fewer_samples import ALL, fewest_samples


@pytest.mark.parametrize(
    ("algorithm", "over", "samples"), [("cos", None, 30), ("cos", "mean", 90), ("kl", None, 90), ("top1", None, ALL)]
)
def test_a_mean_keeps_more_samples_than_a_worst_loss_and_a_count_keeps_all(algorithm, over, samples):
    default = Accuracy({"y": dict.fromkeys(("cos", "kl", "top1"), 0.0)}, samples=500, kinds={"y": "classes"})
    fewest = fewest_samples(Gate(algorithm, 0.01, over=over), default)
    assert effort_options(Settings(), shapes=1, fewest=fewest)[-1].samples == samples
