"""A simulated machine on which the product's own confirmation and check run, with their default sample counts."""

import math
import random
from collections import Counter
from dataclasses import dataclass

from routes.route import Route
from tuner.check.findings import CheckResult
from tuner.check.route_check import Build, RouteCheck
from tuner.data.accuracy.result import Accuracy
from tuner.measure.timing.confirm import BLOCKS, pairs_per_block, summarise
from tuner.measure.timing.pairing import PairedTimer
from tuner.settings import Settings
from tuner.store.route_file import Measured, RouteFile

DEFAULT = Route()
ROUTE = DEFAULT.with_changes({"-a": "on"})
EXACT = Accuracy({"y": {"relL2": 0.0}})
DEFAULT_MS, SPEEDUP = 10.0, 1.3


@dataclass(eq=False)
class Engine:
    milliseconds: float


class Machine:
    """Each sample has its own noise, the machine's speed wanders by some 10%, and each build has its luck."""

    def __init__(self, seed, noise=0.03, build_spread=0.015):
        self.random = random.Random(seed)
        self.noise, self.build_spread = noise, build_spread
        self.default_ms, self.route_ms = DEFAULT_MS, DEFAULT_MS / SPEEDUP
        self._drift = 0.0

    def build(self, route, default=None):
        usual = self.route_ms if route else self.default_ms
        milliseconds = usual * math.exp(self.random.gauss(0, self.build_spread))
        return Build(Engine(milliseconds), str(milliseconds), EXACT)

    def block(self, engine, against):
        paired = PairedTimer(self._timer(against or engine), self._timer(engine), 0, self.random.getrandbits(32))
        return paired.take(pairs_per_block(Settings().effort, DEFAULT_MS))

    def discard(self, engine):
        pass

    def record(self, contenders=1):
        """What a sweep would save, and ship, after picking the luckiest of so many equally good routes."""
        default = self.build(DEFAULT).engine
        winner = min((self.build(ROUTE).engine for _ in range(contenders)), key=lambda engine: engine.milliseconds)
        found = summarise([self.block(winner, default) for _ in range(BLOCKS)])
        measured = Measured(verdict="faster", speedup=found.speedup, error=found.error, contenders=contenders)
        return RouteFile(ROUTE, DEFAULT, Settings(), None, measured, {}), winner

    def check(self, recorded, shipped=None, tolerance=0.05):
        report = CheckResult("route.yaml", tolerance, recorded_speedup=recorded.measured.speedup)
        RouteCheck(recorded, self, report).run(shipped)
        return report

    def _timer(self, engine):
        gauss = self.random.gauss

        def time_runs(runs):
            self._drift = 0.999 * self._drift + gauss(0, 0.0045)
            return [engine.milliseconds * math.exp(self._drift + gauss(0, self.noise))] * runs

        return time_runs


def simulate(checks, route_time=1.0, default_time=1.0, contenders=1, against=False, **machine):
    """The count of each verdict, and the mean number of builds. Each check has a recording of its own."""
    verdicts, builds = Counter(), 0
    for seed in range(checks):
        simulated = Machine(seed, **machine)
        recorded, shipped = simulated.record(contenders)
        simulated.route_ms *= route_time
        simulated.default_ms *= default_time
        report = simulated.check(recorded, shipped if against else None)
        verdicts[report.verdict] += 1
        builds += report.builds
    return verdicts, builds / checks
