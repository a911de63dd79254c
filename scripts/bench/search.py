"""Compare the searches by the gain that they find in a number of builds. No engine is built.

python scripts/bench/search.py simulated [--plot docs/benchmarks/search.svg]
python scripts/bench/search.py variants
python scripts/bench/search.py landscapes --data FOLDER
python scripts/bench/search.py speed
"""

import argparse
import json
import random
from collections import deque
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import search_spaces

from routes import make_search

RIVALS = ("adaptive", "tpe", "random", "fast", "mixed-fast", "mixed")
FAILURE_TIME = 100.0
VARIANTS = {
    "three times the noise": (partial(search_spaces.sparse, noise=0.03), 100),
    "twice the active knobs": (partial(search_spaces.sparse, active=2), 100),
    "layered": (search_spaces.layered, 100),
    "layered, default fails": (partial(search_spaces.layered, broken_default=True), 100),
    "precision": (search_spaces.precision, 40),
    "precision, default fails": (partial(search_spaces.precision, broken_default=True), 40),
    "chain": (search_spaces.chain, 40),
}


class RandomSearch:
    """Each knob takes a value drawn uniformly."""

    def __init__(self, space, seed):
        self.space, self.random = space, random.Random(seed)

    def ask(self):
        return self.space.baseline.with_changes({k: self.random.choice(v) for k, v in self.space.choices.items()})

    def tell(self, route, time, loss, stderr):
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

    def tell(self, route, time, loss, stderr):
        self.study.tell(self.trial, time if time and loss <= 1 else FAILURE_TIME)


def picks(name, problem, budget, at_once=1):
    """After each build, the passing route with the lowest measured time. Asking for a route again costs no build."""
    if rival := {"tpe": TpeSearch, "random": RandomSearch}.get(name):
        search = rival(problem.space, problem.seed)
    else:
        search = make_search(name, problem.space, budget, problem.seed)
    out, built, history, best = deque([problem.space.baseline]), set(), [], (float("inf"), None)
    for _ in range(3 * (budget or 10**6)):
        if not out or len(built) == budget:
            break
        route = out.popleft()
        time, loss = problem.measure(route)
        search.tell(route, time, loss, stderr=time and time * problem.noise)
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


def simulated(bench, options):
    print_row("Search", "Budget", "Median builds", "Mean gain share", "Worst")
    runs = [("adaptive", 60, 1), *((name, 100, 1) for name in RIVALS), ("adaptive", 128, 8)]
    drawn = {}
    for name, budget, at_once in [*runs, *((name, None, 1) for name in ("fast", "mixed-fast", "mixed"))]:
        curves = drawn[name, budget] = bench.curves("sparse", search_spaces.sparse, name, budget, at_once)
        ends = [curve[-1] for curve in curves]
        title = name if at_once == 1 else f"{name}, {at_once} at once"
        print_row(title, budget or "none", round(median(map(len, curves))), mean(ends), min(ends))
    if options.plot:
        shown = [("adaptive", 100), ("tpe", 100), ("random", 100), ("mixed-fast", None), ("mixed", None)]
        plot({name: drawn[name, budget] for name, budget in shown}, options.plot)


def variants(bench, options):
    print_row("Space", "Builds", *RIVALS)
    for label, (maker, budget) in VARIANTS.items():
        if label in (options.only or VARIANTS):
            curves = [bench.curves(label, maker, name, budget) for name in RIVALS]
            print_row(label, budget, *(share_after(one, budget) for one in curves))


def landscapes(bench, options):
    """The speed of the pick as a share of the optimum's, after at most 100 builds."""
    print_row("Space", *RIVALS, "Builds by adaptive")
    table = []
    for path in sorted(options.data.glob("*.csv")):
        maker = partial(search_spaces.landscape, path)
        optima = [maker(seed).optimum for seed in bench.seeds]
        curves = [bench.curves(path.stem, maker, name, 100) for name in RIVALS]
        table.append([mean(o ** (1 - c[-1]) for o, c in zip(optima, one, strict=True)) for one in curves])
        print_row(path.stem, *table[-1], round(median(map(len, curves[0]))))
    print_row("Mean", *map(mean, zip(*table, strict=True)), "")


def speed(bench, options):
    """Seconds to propose a route over 215 knobs, with the default budget."""
    seconds = []
    for seed in bench.seeds:
        problem = search_spaces.sparse(seed, knobs=215)
        search = make_search("adaptive", problem.space, seed=seed)
        while True:
            started = perf_counter()
            if (route := search.ask()) is None:
                break
            seconds.append(perf_counter() - started)
            search.tell(route, *problem.measure(route))
    print_row("Routes", "Median seconds", "Most")
    print_row(len(seconds), median(seconds), max(seconds))


def plot(curves, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "search"})
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, runs in curves.items():
        longest = max(map(len, runs))
        builds = sorted({round(longest ** (step / 150)) for step in range(151)})
        axes.plot(builds, [share_after(runs, count) for count in builds], label=name.replace("tpe", "Optuna TPE"))
    axes.set(xscale="log", xlim=(5, None), xlabel="Builds", ylabel="Mean gain share", title="209 knobs (simulated)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parts = {part.__name__: part for part in (simulated, variants, landscapes, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000, help="seeds under 100 were used to tune adaptive")
    parser.add_argument("--data", type=Path, help="a folder of CSV files with a column per knob, then `time`")
    parser.add_argument("--only", action="append", choices=VARIANTS, help="a variant to run; repeatable")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--cache", type=Path, help="keeps finished runs; empty it after changing a search")
    options = parser.parse_args()
    if options.part == "landscapes" and not (options.data and any(options.data.glob("*.csv"))):
        parser.error("landscapes needs --data, a folder of CSV files")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    bench = Bench(range(options.first_seed, options.first_seed + options.seeds), options.cache)
    parts[options.part](bench, options)


if __name__ == "__main__":
    main()
