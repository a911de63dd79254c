"""The product's own timing code and default sample counts, on simulated engines."""

import itertools
import random
from types import SimpleNamespace

import pytest

from tests.standins.noisy_machine import BASE_MS, EFFORT, Machine, count_verdicts, simulate_varying_builds
from tuner.measure.objectives import OBJECTIVES
from tuner.measure.timing.confirm import summarise
from tuner.measure.timing.estimate import estimate
from tuner.measure.timing.pairing import PairedTimer, TimingEffort, screen, take_together
from tuner.sweep.rules.winner import Finalist, confirm


def test_equal_routes_are_hardly_ever_called_faster_and_one_that_is_5_percent_faster_is_found():
    counts = count_verdicts(500, (0, 0.05))
    assert counts[0]["wrong"] <= 10 and counts[0]["keep-default"] >= 475
    assert counts[0.05]["right"] >= 450


@pytest.mark.parametrize("objective", ["p99", "throughput", "size"])
def test_under_every_objective_rare_stalls_neither_make_a_gain_nor_hide_one(objective):
    counts = count_verdicts(40, (0, 1), objective, routes=5)
    assert counts[0]["wrong"] == 0 and counts[1]["right"] >= 36


def test_where_builds_vary_lucky_files_win_but_their_routes_are_not_credited():
    verdicts, credited = zip(*(simulate_varying_builds(seed, 0, 0.015, 10) for seed in range(50)), strict=True)
    assert verdicts.count("faster") >= 10 and credited.count(None) >= 49


@pytest.mark.parametrize(("shares", "p99"), [((0.003, 0.003), 1), ((0.006, 0.006), 50), ((0.02, 0.003), 100)])
def test_the_p99_of_a_mix_leaves_out_slow_shapes_that_are_rarer_than_one_request_in_100(shares, p99):
    engine = SimpleNamespace(time=lambda inputs, runs: [inputs["ms"]] * runs)
    traffic = [({"ms": 1}, 1 - sum(shares)), ({"ms": 100}, shares[0]), ({"ms": 50}, shares[1])]
    assert OBJECTIVES["p99"].read(engine, traffic, 1, 1) == [p99]


def test_the_interval_covers_the_truth():
    findings = [summarise([Machine(10 * seed + n).paired(0.8).take(20) for n in range(5)]) for seed in range(200)]
    assert sum(finding.low <= 1.25 <= finding.high for finding in findings) >= 188


def test_sampling_stops_early_for_a_clear_loser():
    loser, contender = Machine(0), Machine(0)
    assert screen(loser.paired(3), EFFORT).ratio == pytest.approx(3, rel=0.1)
    screen(contender.paired(1), EFFORT)
    assert loser.samples < contender.samples / 2


def test_a_route_that_cannot_beat_the_best_is_timed_roughly_and_a_contender_as_before():
    def samples(to_beat):
        machines = [Machine(seed) for seed in range(20)]
        ratios = [screen(machine.paired(0.8), EFFORT, to_beat=to_beat).ratio for machine in machines]
        assert ratios == pytest.approx([0.8] * 20, rel=0.08)
        return sum(machine.samples for machine in machines)

    assert samples(0.5) < 0.7 * samples(None)
    assert samples(0.78) == samples(None)


def test_readings_of_several_shapes_are_fewer_only_once_their_error_is_fine():
    def pairs(noise, shapes):
        chance, readings = random.Random(0), []

        def timer(runs):
            readings.append(runs)
            return [100 * chance.lognormvariate(0, noise)]

        screen(PairedTimer(timer, timer, 0, 0), TimingEffort(0, 20, 0), to_beat=1.0, shapes=shapes)
        return len(readings) // 2 - 1

    assert (pairs(0.002, shapes=6), pairs(0.002, shapes=1), pairs(0.05, shapes=6)) == (6, 20, 20)


def test_engines_that_share_the_default_are_paired_with_its_reading_of_the_same_round():
    calls = itertools.count(-3)

    def timer(factor):
        return lambda _: [factor * 10 * (2 + next(calls) // 3)]

    half, quarter = take_together(timer(1), [timer(0.5), timer(0.25)], 7, warm_up_ms=0, seed=0)
    assert [[own / default for default, own in pairs] for pairs in (half, quarter)] == [[0.5] * 7, [0.25] * 7]


def test_timing_in_turn_cancels_a_steady_drift():
    ratios = [estimate(Machine(seed).paired(0.8, in_turn=lambda: True).take(20)).ratio for seed in range(20)]
    assert ratios == pytest.approx([0.8] * 20, rel=0.06)


@pytest.mark.parametrize(("slow_blocks", "verdict"), [(5, "keep-default"), (10, "unconfirmed")])
def test_a_spell_in_which_the_default_is_slow_makes_no_winner(slow_blocks, verdict):
    def time_block(block, _):
        machine, factor = (Machine(block, 3.5 * BASE_MS), 0.5) if block < slow_blocks else (Machine(block), 1.8)
        return machine.paired(factor).take(20)

    assert confirm([Finalist(2.0, {})], time_block, BASE_MS).verdict == verdict


def test_blocks_that_disagree_are_unconfirmed():
    decision = confirm(
        [Finalist(1.5, {})], lambda block, _: Machine(block).paired(0.6 + 0.5 * (block % 2)).take(20), None
    )
    assert (decision.verdict, decision.doubt.is_steady) == ("unconfirmed", False)


def test_a_clear_gain_needs_half_the_pairs_where_a_reading_runs_several_shapes():
    def pairs(shapes):
        chance, readings = random.Random(0), []

        def candidate(runs):
            readings.append(runs)
            return [60 * chance.lognormvariate(0, 0.12)]

        screen(PairedTimer(lambda _: [100], candidate, 0, 0), TimingEffort(0, 20, 0), to_beat=0.6, shapes=shapes)
        return len(readings) - 1

    assert (pairs(shapes=6), pairs(shapes=1)) == (10, 20)
