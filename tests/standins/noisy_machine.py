"""A simulated machine with noise, drift and stalls, on which the product's own timing code runs whole sweeps."""

import math
import random

from msgspec.structs import replace

from tests.standins.rig import ROOT
from tuner.measure.timing.confirm import Finalist, confirm, pairs_per_block
from tuner.measure.timing.estimate import Estimate
from tuner.measure.timing.pairing import PairedTimer, screen
from tuner.settings import Settings
from tuner.store.history import History
from tuner.store.reading import read_cache
from tuner.store.rows import Trial
from tuner.sweep.shortlist import replayed_shortlist

EFFORT = Settings().effort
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

    def paired(self, factor, **options):
        def timer(factor):
            return lambda runs: [self.sample(factor) for _ in range(runs)]

        return PairedTimer(timer(1), timer(factor), EFFORT.warm_up_ms, self.chance.getrandbits(32), **options)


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
    screened = [screen(machine.paired(factor), EFFORT) for factor in factors]
    usual_ms = sorted(each.default_ms for each in screened)[len(screened) // 2]
    chosen = shortlisted(screened)
    if not chosen:
        return "keep-default", 1.0
    pairs = pairs_per_block(EFFORT, usual_ms)
    finalists = [Finalist(1 / screened[at].ratio, 1) for at in chosen]
    decision = confirm(finalists, lambda block, at: machine.paired(factors[chosen[at]]).take(pairs), usual_ms)
    return decision.verdict, factors[chosen[decision.pick]]
