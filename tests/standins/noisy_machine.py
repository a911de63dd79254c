"""A simulated machine with noise, drift and stalls, on which the product's own timing code runs whole sweeps."""

import math
import random
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from tests.standins.rig import ROOT
from tuner.execution.protocol import Outcome
from tuner.measure.messages import TrialResult
from tuner.measure.timing.confirm import BLOCKS, pairs_per_block
from tuner.measure.timing.estimate import Estimate
from tuner.measure.timing.luck import route_is_faster
from tuner.measure.timing.pairing import PairedTimer, screen
from tuner.settings import Settings
from tuner.store.history import History
from tuner.store.reading import read_cache
from tuner.sweep.budget import effort_options
from tuner.sweep.rules.finalists import replayed_shortlist
from tuner.sweep.rules.time_plan import least
from tuner.sweep.rules.winner import Finalist, confirm
from tuner.sweep.trial_row import trial_row

USUAL = Settings()
EFFORT = USUAL.effort
BASE_MS, BASE_BYTES = 25.0, 10**7
V1_CACHE = ROOT / "tests/fixtures/v1/sweep.jsonl"
HEADER = replace(read_cache(V1_CACHE).header, settings={}, folder=str(V1_CACHE.parent))
BUILT = Outcome("done", files={"engine": ""})


def _noise(draw, chunk=512):
    while True:
        yield from (draw.normal(1, 0.03, chunk) * np.where(draw.random(chunk) < 1 / 500, 30, 1)).tolist()


class Machine:
    """3% noise per run, a drift of ±30% over a minute or so, and one run in 500 thirty times too long."""

    def __init__(self, seed, base_ms=BASE_MS, settings=USUAL):
        self.chance = random.Random(seed)
        self.now = self.chance.uniform(0, 60)
        self.period = self.chance.uniform(20, 120)
        self.base_ms, self.settings = base_ms, settings
        self.noise = _noise(np.random.default_rng(seed))
        self.samples = 0

    def monotonic(self):
        return self.now

    def run(self, factor, runs):
        times, now, scale, pace = [], self.now, self.base_ms * factor, 2 * math.pi / self.period
        for noise in islice(self.noise, runs):
            times.append(milliseconds := scale * noise * (1 + 0.3 * math.sin(pace * now)))
            now += milliseconds / 1000
        self.now = now
        self.samples += runs
        return times

    def paired(self, factor, default=1.0, **options):
        settings = self.settings
        timers = (
            partial(settings.goal.read, Engine(self, each), [({}, 1.0)], streams=settings.streams)
            for each in (default, factor)
        )
        return PairedTimer(*timers, settings.warm_up, self.chance.getrandbits(32), **options)


@dataclass
class Engine:
    """Takes `factor` times the machine's usual time. Its streams queue for one device."""

    machine: Machine
    factor: float

    def time(self, inputs, runs):
        return self.machine.run(self.factor, runs)

    def time_streams(self, inputs, runs, streams):
        return statistics.fmean(self.time(inputs, runs * streams))


class Sweep:
    """A factor scales an engine's time and its size alike."""

    def __init__(self, seed, objective="latency", is_hurried=False):
        """A hurried sweep has the least effort that a time limit can leave."""
        self.header = replace(HEADER, settings={"objective": objective})
        self.settings = Settings(objective=objective)
        self.blocks = BLOCKS
        if is_hurried:
            effort = least(effort_options(self.settings, shapes=1))
            timing, self.blocks = effort.timing, effort.blocks
            iterations = int(timing.pairs / self.settings.goal.pair_share)
            self.settings = Settings(
                objective=objective, warm_up=timing.warm_up_ms, iterations=iterations, duration=timing.seconds
            )
        self.machine = Machine(seed, settings=self.settings)
        self.default = 1.0
        self.screened = {}

    def build(self, factor, spread):
        return factor * self.machine.chance.lognormvariate(0, spread)

    def screen(self, factor):
        return screen(self.machine.paired(factor, self.default), self.settings.effort)

    def run(self, factors):
        """The verdict, and the place in `factors` of the best finalist.

        A route that an earlier run had too keeps its timing, since screening takes most of a simulation's time.
        """
        history, settings = History(V1_CACHE, self.header), self.settings
        for route in enumerate(factors):
            if route not in self.screened:
                self.screened[route] = self.screen(route[1])
        screened = [self.screened[route] for route in enumerate(factors)]
        usual_ms = statistics.median_high(each.default_ms for each in screened)
        trials = zip([self.default, *factors], [Estimate(0, 0, 0, usual_ms), *screened], strict=True)
        for number, (factor, timing) in enumerate(trials):
            route = history.baseline.with_changes({"-route": str(number)} if number else {})
            result = TrialResult(engine="engine", timing=timing, engine_bytes=round(factor * BASE_BYTES))
            history.add(route, trial_row(history, route, result, BUILT))
        chosen = [entry.trial.iter - 1 for entry in replayed_shortlist(history)]
        if not chosen:
            return "keep-default", None
        if settings.goal.of_size:
            return "smaller", chosen[0]
        reading_ms = usual_ms * settings.goal.runs(1, settings.streams)
        pairs = pairs_per_block(settings.effort, reading_ms)
        decision = confirm(
            [Finalist(1 / screened[at].ratio, {"-route": str(at)}) for at in chosen],
            lambda block, at: self.machine.paired(factors[chosen[at]], self.default).take(pairs),
            usual_ms,
            self.blocks,
            BLOCKS * pairs_per_block(Settings(objective=settings.objective).effort, reading_ms),
        )
        return decision.verdict, chosen[decision.pick]

    def clock(self):
        """A sample of p99 or throughput lasts far longer than its figure, so sampling must see the machine's time."""
        return patch("tuner.measure.timing.pairing.time", self.machine)


def one_better(gain, routes):
    return [1 / (1 + gain) if at == routes // 2 else 1.0 for at in range(routes)]


def count_verdicts(sweeps, gains, objective="latency", routes=20, is_hurried=False):
    """For each true gain of one route: `right` and `wrong` are the gains claimed for it and for one of the others."""
    counts = {gain: Counter() for gain in gains}
    for seed in range(sweeps):
        sweep = Sweep(seed, objective, is_hurried)
        with sweep.clock():
            for gain in gains:
                verdict, pick = sweep.run(factors := one_better(gain, routes))
                if verdict in ("faster", "smaller"):
                    verdict = "right" if factors[pick] < 1 else "wrong"
                counts[gain][verdict] += 1
    return counts


def simulate_varying_builds(seed, gain, spread, routes=20):
    """The verdict on the file, and the true factor of the route that is credited and saved, if any is."""
    sweep, factors = Sweep(seed), one_better(gain, routes)
    sweep.default = sweep.build(1.0, spread)
    with sweep.clock():
        verdict, pick = sweep.run([sweep.build(factor, spread) for factor in factors])
        if verdict != "faster":
            return verdict, None
        default, route = [], []
        while (is_faster := route_is_faster(default, route)) is None:
            default.append(sweep.screen(sweep.build(1.0, spread)).ratio)
            route.append(sweep.screen(sweep.build(factors[pick], spread)).ratio)
    return verdict, factors[pick] if is_faster else None
