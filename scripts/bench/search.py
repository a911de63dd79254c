"""Compare the searches by the gain that they find in a number of builds. No engine is built.

python scripts/bench/search.py gcc --cache FOLDER [--plot docs/benchmarks/search.svg]
python scripts/bench/search.py simulated [--only NAME]
python scripts/bench/search.py regions
python scripts/bench/search.py landscapes --data FOLDER
python scripts/bench/search.py speed
"""

import argparse
import json
import math
import random
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import search_gcc
import search_spaces
import search_tables

from routes import make_search

RIVALS = ("adaptive", "tpe", "random", "mixed")
FAILURE_TIME = 100.0
SIMULATED = {
    "sparse": (search_spaces.sparse, 100),
    "by part": (search_spaces.blocks, 50),
    "by part, totals only": (lambda seed: replace(search_spaces.blocks(seed), parts=None), 50),
    "dense": (search_spaces.dense, 100),
    "three times the noise": (partial(search_spaces.sparse, noise=0.03), 100),
    "twice the active knobs": (partial(search_spaces.sparse, active=2), 100),
    "layered": (search_spaces.layered, 100),
    "layered, default fails": (partial(search_spaces.layered, broken_default=True), 100),
    "precision": (search_spaces.precision, 40),
    "precision, default fails": (partial(search_spaces.precision, broken_default=True), 40),
    "chain": (search_spaces.chain, 40),
    "kernel": (search_tables.kernel, 100),
}


class RandomSearch:
    """Each knob takes a value drawn uniformly."""

    def __init__(self, space, seed):
        self.space, self.random = space, random.Random(seed)

    def ask(self):
        return self.space.baseline.with_changes({k: self.random.choice(v) for k, v in self.space.choices.items()})

    def tell(self, route, time, loss, **_):
        """It learns nothing."""


class TpeSearch:
    """Optuna's TPE at its default settings. A failed or inaccurate route is scored as very slow."""

    def __init__(self, space, seed):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.space, self.study = space, optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        self.lists = {name: optuna.distributions.CategoricalDistribution(v) for name, v in space.choices.items()}
        self.study.enqueue_trial(dict(space.baseline))
        self.trial = self.study.ask(self.lists)

    def ask(self):
        self.trial = self.study.ask(self.lists)
        return self.space.baseline.with_changes(self.trial.params)

    def tell(self, route, time, loss, **_):
        self.study.tell(self.trial, time if time and loss <= 1 else FAILURE_TIME)


def picks(name, problem, budget, at_once=1):
    """After each build, the passing route with the lowest measured time. Asking for a route again costs no build."""
    if rival := {"tpe": TpeSearch, "random": RandomSearch}.get(name):
        search = rival(problem.space, problem.seed)
    else:
        search = make_search(name, problem.space, budget, problem.seed, hints=problem.hints)
    out, built, history, best = deque([problem.space.baseline]), set(), [], (float("inf"), None)
    for _ in range(3 * (budget or 10**6)):
        if not out or len(built) == budget:
            break
        route = out.popleft()
        time, loss = problem.measure(route)
        parts = problem.parts(route) if time and problem.parts else None
        search.tell(route, time, loss, stderr=time and time * problem.noise, parts=parts)
        if time and loss <= 1 and time < best[0]:
            best = time, route
        if route not in built:
            built.add(route)
            history.append(best[1])
        while len(out) < at_once and (route := search.ask()) is not None:
            out.append(route)
    return history


class Bench:
    """Runs searches over seeds. With a cache folder each run is done once, so a long benchmark can be interrupted."""

    def __init__(self, seeds, cache):
        self.seeds, self.cache = seeds, cache

    def curves(self, label, maker, name, budget, at_once=1):
        """Per seed, the gain share after each build."""
        found = []
        for seed in self.seeds:
            path = self.cache and self.cache / f"{name} {label} {budget} {at_once} {seed}.json"
            if path and path.exists():
                found.append(json.loads(path.read_text()))
                continue
            problem = maker(seed)
            history = picks(name, problem, budget, at_once)
            shares = {route: problem.gain_share(route) for route in set(history)}
            found.append([shares[route] for route in history])
            if path:
                path.with_suffix(".part").write_text(json.dumps(found[-1]))
                path.with_suffix(".part").replace(path)
        return found


def share_after(curves, builds):
    return mean(curve[:builds][-1] for curve in curves)


def print_row(*cells):
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def gcc(bench, options):
    """Gain is counted up to a descent from the best route that any search found."""
    runs = [(name, budget) for name in options.searches for budget in ((50, 100) if name == "adaptive" else (100,))]
    shares = {run: [] for run in runs}
    print_row("Program", "Reference", *(f"{name}, {builds}" for builds in (50, 100) for name in options.searches))

    def cells(curves):
        # Only `adaptive` plans for its budget. For the others, 50 builds are the first 50 of 100.
        pairs = ((name, builds) for builds in (50, 100) for name in options.searches)
        return [share_after(curves.get(pair) or curves[pair[0], 100], pair[1]) for pair in pairs]

    for source in sorted(options.programs.glob("*.c")):
        compiler = search_gcc.Compiler(source, options.cache)
        # Until the reference is known, an optimum of 1/e makes each share a plain log ratio.
        maker = partial(search_spaces.Problem, compiler.space, compiler.measure, 1 / math.e, 0.0)
        logs = {run: bench.curves(f"gcc {source.stem}", maker, *run) for run in runs}
        gain = -math.log(compiler.measure(compiler.descend())[0])
        curves = {run: [[log / gain for log in curve] for curve in found] for run, found in logs.items()}
        print_row(source.name, math.exp(gain), *cells(curves))
        for run in runs:
            shares[run] += curves[run]
    print_row("Mean", "", *cells(shares))
    if options.plot:
        plot({name: shares[name, 100] for name in options.searches}, options.plot)


def simulated(bench, options):
    print_row("Space", "Builds", *options.searches, "Worst of the first")
    for label in options.only or SIMULATED:
        maker, budget = SIMULATED[label]
        curves = [bench.curves(label, maker, name, budget, options.at_once) for name in options.searches]
        print_row(label, budget, *(share_after(one, budget) for one in curves), min(one[-1] for one in curves[0]))


def regions(bench, options):
    """How much slower than the optimum the pick is after 15 builds, in percent."""
    print_row("Search", "Mean", "Median", "Share within 3%")
    runs = [(name, False) for name in options.searches] + [("adaptive", True)]
    for name, by_part in runs:
        maker, label = partial(search_spaces.regions, by_part=by_part), ", with parts" * by_part
        curves = bench.curves(f"regions{label}", maker, name, 15)
        gaps = [100 * (maker(seed).optimum ** (c[-1] - 1) - 1) for seed, c in zip(bench.seeds, curves, strict=True)]
        print_row(name + label, mean(gaps), median(gaps), mean(float(gap <= 3) for gap in gaps))


def landscapes(bench, options):
    """The speed of the pick as a share of the optimum's, after at most 100 builds."""
    print_row("Space", *options.searches, "Builds by the first")
    table = []
    for path in sorted(options.data.glob("*.csv")):
        maker = partial(search_tables.landscape, path)
        optima = [maker(seed).optimum for seed in bench.seeds]
        curves = [bench.curves(path.stem, maker, name, 100) for name in options.searches]
        table.append([mean(o ** (1 - c[-1]) for o, c in zip(optima, one, strict=True)) for one in curves])
        print_row(path.stem, *table[-1], round(median(map(len, curves[0]))))
    print_row("Mean", *map(mean, zip(*table, strict=True)), "")


def speed(bench, options):
    """Seconds to propose a route, with the default budget."""
    print_row("Space", "Routes", "Median seconds", "Most")
    makers = {"215 knobs": partial(search_spaces.sparse, knobs=215), "209 knobs, by part": search_spaces.blocks}
    for label, maker in makers.items():
        seconds = []
        for problem in map(maker, bench.seeds):
            search = make_search("adaptive", problem.space, seed=problem.seed)
            while (started := perf_counter()) and (route := search.ask()) is not None:
                seconds.append(perf_counter() - started)
                search.tell(route, *problem.measure(route), parts=problem.parts and problem.parts(route))
        print_row(label, len(seconds), median(seconds), max(seconds))


def plot(curves, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "search"})
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, runs in curves.items():
        builds = range(1, max(map(len, runs)) + 1)
        axes.plot(builds, [share_after(runs, count) for count in builds], label=name.replace("tpe", "Optuna TPE"))
    axes.set(ylim=(0, 1), xlabel="Builds", ylabel="Mean gain share", title="GCC's on/off flags, on three programs")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parts = {part.__name__: part for part in (gcc, simulated, regions, landscapes, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000, help="seeds under 100 were used to tune adaptive")
    parser.add_argument("--data", type=Path, help="a folder of CSV files with a column per knob, then `time`")
    parser.add_argument("--only", action="append", choices=SIMULATED, help="a simulated space to run; repeatable")
    parser.add_argument("--searches", nargs="+", default=RIVALS)
    parser.add_argument("--at-once", type=int, default=1, help="routes out together, on the simulated spaces")
    parser.add_argument("--programs", type=Path, default=search_gcc.PROGRAMS / "scored", help="a folder of C files")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--cache", type=Path, help="keeps finished runs; empty it after changing a search")
    options = parser.parse_args()
    if options.part == "landscapes" and not (options.data and any(options.data.glob("*.csv"))):
        parser.error("landscapes needs --data, a folder of CSV files")
    if options.part == "gcc" and not options.cache:
        parser.error("gcc needs --cache, a folder for the results of its builds")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    bench = Bench(range(options.first_seed, options.first_seed + options.seeds), options.cache)
    parts[options.part](bench, options)


if __name__ == "__main__":
    main()
