"""The product's own timing code and default sample counts, on simulated engines."""

import pytest

from tests.standins.noisy_machine import BASE_MS, EFFORT, Machine, simulate_sweep
from tuner.measure.timing.confirm import Finalist, confirm, summarise
from tuner.measure.timing.estimate import estimate
from tuner.measure.timing.pairing import screen


def test_equal_routes_are_hardly_ever_called_faster():
    verdicts = [simulate_sweep(seed, [1.0] * 20)[0] for seed in range(500)]
    assert verdicts.count("faster") <= 10
    assert verdicts.count("keep-default") >= 475


def test_one_route_that_is_5_percent_faster_is_found():
    factors = [1.0] * 12 + [1 / 1.05] + [1.0] * 7
    outcomes = [simulate_sweep(seed, factors) for seed in range(500)]
    assert outcomes.count(("faster", 1 / 1.05)) >= 450


def test_the_interval_covers_the_truth():
    findings = [summarise([Machine(10 * seed + n).paired(0.8).take(20) for n in range(5)]) for seed in range(200)]
    assert sum(finding.low <= 1.25 <= finding.high for finding in findings) >= 188


def test_sampling_stops_early_for_a_clear_loser():
    loser, contender = Machine(0), Machine(0)
    assert screen(loser.paired(3), EFFORT).ratio == pytest.approx(3, rel=0.1)
    screen(contender.paired(1), EFFORT)
    assert loser.samples < contender.samples / 2


def test_timing_in_turn_cancels_a_steady_drift():
    ratios = [estimate(Machine(seed).paired(0.8, in_turn=lambda: True).take(20)).ratio for seed in range(20)]
    assert ratios == pytest.approx([0.8] * 20, rel=0.06)


@pytest.mark.parametrize(("slow_blocks", "verdict"), [(5, "keep-default"), (10, "unconfirmed")])
def test_a_spell_in_which_the_default_is_slow_makes_no_winner(slow_blocks, verdict):
    def time_block(block, _):
        machine, factor = (Machine(block, 3.5 * BASE_MS), 0.5) if block < slow_blocks else (Machine(block), 1.8)
        return machine.paired(factor).take(20)

    assert confirm([Finalist(2.0, 1)], time_block, BASE_MS).verdict == verdict


def test_blocks_that_disagree_are_unconfirmed():
    decision = confirm(
        [Finalist(1.5, 1)], lambda block, _: Machine(block).paired(0.6 + 0.5 * (block % 2)).take(20), None
    )
    assert (decision.verdict, "at odds" in decision.doubt) == ("unconfirmed", True)


def test_of_two_finalists_as_fast_as_each_other_the_simpler_wins():
    decision = confirm([Finalist(2, 9), Finalist(2, 1)], lambda _, at: [(10.0, 5.0 + at / 50)] * 20, None)
    assert (decision.verdict, decision.pick) == ("faster", 1)
