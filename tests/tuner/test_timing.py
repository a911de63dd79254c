"""The product's own timing code and default sample counts, on simulated engines."""

import math
import random

import pytest
from msgspec.structs import replace

from tests.conftest import ROOT
from tuner.cache.history import History
from tuner.cache.reading import read_cache
from tuner.cache.rows import Trial
from tuner.jobs.messages import effort_of
from tuner.settings import Settings
from tuner.sweep.shortlist import replayed_shortlist
from tuner.timing.confirm import Finalist, confirm, pairs_per_block, summarise
from tuner.timing.estimate import Estimate, estimate
from tuner.timing.pairing import Duel, screen

EFFORT = effort_of(Settings())
BASE_MS = 25.0
V1_CACHE = ROOT / "tests/fixtures/v1/sweep.jsonl"
HEADER = replace(read_cache(V1_CACHE).header, settings={}, folder=str(V1_CACHE.parent))


class Machine:
    """3% noise per sample, a drift of ±30% over a minute or so, and one sample in 500 thirty times too long."""

    def __init__(self, seed, base_ms=BASE_MS):
        self.chance = random.Random(seed)
        self.now = self.chance.uniform(0, 60)
        self.period = self.chance.uniform(20, 120)
        self.base_ms = base_ms
        self.samples = 0

    def sample(self, factor):
        drift = 1 + 0.3 * math.sin(2 * math.pi * self.now / self.period)
        stall = 30 if self.chance.random() < 1 / 500 else 1
        milliseconds = self.base_ms * factor * drift * stall * self.chance.gauss(1, 0.03)
        self.now += milliseconds / 1000
        self.samples += 1
        return milliseconds

    def duel(self, factor, **options):
        def timer(factor):
            return lambda runs: [self.sample(factor) for _ in range(runs)]

        return Duel(timer(1), timer(factor), EFFORT.warm_up_ms, self.chance.getrandbits(32), **options)


def shortlisted(screened):
    history = History(V1_CACHE, HEADER)
    for number, found in enumerate([Estimate(0, 0, 0, BASE_MS), *screened]):
        row = {"iter": number, "build_route": "", "crash": False, "error_message": "", "status": "ok"}
        route = history.baseline.with_changes({"-route": str(number)} if number else {})
        history.add(route, Trial(**row, ratio=found.ratio, ratio_error=found.error))
    return [entry.trial.iter - 1 for entry in replayed_shortlist(history)]


def simulate_sweep(seed, factors):
    """The verdict and the winner's true time, through the sweep's own choice of finalists."""
    machine = Machine(seed)
    screened = [screen(machine.duel(factor), EFFORT) for factor in factors]
    usual_ms = sorted(each.default_ms for each in screened)[len(screened) // 2]
    chosen = shortlisted(screened)
    if not chosen:
        return "keep-default", 1.0
    pairs = pairs_per_block(EFFORT, usual_ms)
    finalists = [Finalist(1 / screened[at].ratio, 1) for at in chosen]
    decision = confirm(finalists, lambda block, at: machine.duel(factors[chosen[at]]).take(pairs), usual_ms)
    return decision.verdict, factors[chosen[decision.pick]]


def test_defect_07_report_07_equal_routes_are_hardly_ever_called_faster():
    verdicts = [simulate_sweep(seed, [1.0] * 20)[0] for seed in range(500)]
    assert verdicts.count("faster") <= 10
    assert verdicts.count("keep-default") >= 475


def test_one_route_that_is_5_percent_faster_is_found():
    factors = [1.0] * 12 + [1 / 1.05] + [1.0] * 7
    outcomes = [simulate_sweep(seed, factors) for seed in range(500)]
    assert outcomes.count(("faster", 1 / 1.05)) >= 450


def test_the_interval_covers_the_truth():
    findings = [summarise([Machine(10 * seed + n).duel(0.8).take(20) for n in range(5)]) for seed in range(200)]
    assert sum(finding.low <= 1.25 <= finding.high for finding in findings) >= 188


def test_sampling_stops_early_for_a_clear_loser():
    loser, contender = Machine(0), Machine(0)
    assert screen(loser.duel(3), EFFORT).ratio == pytest.approx(3, rel=0.1)
    screen(contender.duel(1), EFFORT)
    assert loser.samples < contender.samples / 2


def test_timing_in_turn_cancels_a_steady_drift():
    ratios = [estimate(Machine(seed).duel(0.8, in_turn=lambda: True).take(20)).ratio for seed in range(20)]
    assert ratios == pytest.approx([0.8] * 20, rel=0.06)


@pytest.mark.parametrize(("slow_blocks", "verdict"), [(5, "keep-default"), (10, "unconfirmed")])
def test_a_spell_in_which_the_default_is_slow_makes_no_winner(slow_blocks, verdict):
    def time_block(block, _):
        machine, factor = (Machine(block, 3.5 * BASE_MS), 0.5) if block < slow_blocks else (Machine(block), 1.8)
        return machine.duel(factor).take(20)

    assert confirm([Finalist(2.0, 1)], time_block, BASE_MS).verdict == verdict


def test_blocks_that_disagree_are_unconfirmed():
    decision = confirm([Finalist(1.5, 1)], lambda block, _: Machine(block).duel(0.6 + 0.5 * (block % 2)).take(20), None)
    assert (decision.verdict, "at odds" in decision.doubt) == ("unconfirmed", True)


def test_of_two_finalists_as_fast_as_each_other_the_simpler_wins():
    decision = confirm([Finalist(2, 9), Finalist(2, 1)], lambda _, at: [(10.0, 5.0 + at / 50)] * 20, None)
    assert (decision.verdict, decision.pick) == ("faster", 1)
