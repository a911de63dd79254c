import itertools
import random
from fractions import Fraction

import pytest

from workloads.bubble import Pipeline
from workloads.errors import WorkloadError


def simulated_efficiency(times, chunks, microbatches):
    """Each device works through its queue in order; a microbatch moves on once it is done."""
    device_free, batch_ready, busy = [0] * len(times), [0] * microbatches, 0
    for _, batch, device in itertools.product(range(chunks), range(microbatches), range(len(times))):
        work = times[device] / chunks
        device_free[device] = batch_ready[batch] = max(device_free[device], batch_ready[batch]) + work
        busy += work
    return busy / (len(times) * max(device_free))


def random_pipelines():
    draw = random.Random(0).randint
    for _ in range(100):
        most = draw(1, 5)
        yield Pipeline([Fraction(draw(1, most)) for _ in range(draw(1, 8))], chunks=draw(1, 4))


@pytest.mark.parametrize(
    ("chunks", "microbatches", "bubble"),
    [(1, 32, Fraction(7, 39)), (1, 64, Fraction(7, 71)), (4, 32, Fraction(7, 135))],
)
def test_the_textbook_figures(chunks, microbatches, bubble):
    assert Pipeline([Fraction(1)] * 8, chunks).efficiency(microbatches) == 1 - bubble


@pytest.mark.parametrize("microbatches", [1, 2, 5, 13])
def test_the_formula_agrees_with_a_simulation(microbatches):
    for pipeline in random_pipelines():
        expected = simulated_efficiency(pipeline.stage_times, pipeline.chunks, microbatches)
        assert pipeline.efficiency(microbatches) == expected, pipeline


@pytest.mark.parametrize("share", [Fraction(1, 2), Fraction(9, 10), Fraction(999, 1000)])
def test_a_target_gets_the_fewest_microbatches(share):
    for pipeline in random_pipelines():
        target = share * pipeline.efficiency_limit()
        needed = pipeline.microbatches_for(target)
        assert pipeline.efficiency(needed) >= target
        assert needed == 1 or pipeline.efficiency(needed - 1) < target


def test_a_target_out_of_reach_names_the_limit():
    with pytest.raises(WorkloadError, match=r"below 75\.0%.*balance"):
        Pipeline([Fraction(1), Fraction(2)]).microbatches_for(Fraction(3, 4))
