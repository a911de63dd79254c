"""How often simulated sweeps of 20 routes end in each verdict: python -m scripts.bench.verdicts [--sweeps N]"""

import argparse
from collections import Counter

from tests.standins.noisy_machine import count_verdicts, simulate_varying_builds

GAINS = {"latency": (0, 0.02, 0.03, 0.05), "p99": (0, 0.05, 0.2, 0.5), "throughput": (0, 0.05), "size": (0, 0.05)}
BUILD_SPREAD = 0.015


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def objectives(sweeps):
    heading("Objective", "True gain", "A gain, that route", "A gain, another", "`keep-default`", "`unconfirmed`")
    for objective, gains in GAINS.items():
        for gain, counts in count_verdicts(sweeps, gains, objective).items():
            cells = (counts[name] for name in ("right", "wrong", "keep-default", "unconfirmed"))
            row(f"`{objective}`", f"{gain:.0%}", *cells)


def hurried(sweeps):
    heading("Least effort, true gain", "A gain, that route", "A gain, another", "`keep-default`", "`unconfirmed`")
    for gain, counts in count_verdicts(sweeps, (0, 0.05, 0.3), is_hurried=True).items():
        row(f"{gain:.0%}", *(counts[name] for name in ("right", "wrong", "keep-default", "unconfirmed")))


def varying_builds(sweeps):
    heading("True gain", "The file is `faster`", "That route is credited and saved", "An inert route is")
    for gain in (0, 0.05):
        outcomes = [simulate_varying_builds(seed, gain, BUILD_SPREAD) for seed in range(sweeps)]
        credited = Counter(factor < 1 for _, factor in outcomes if factor)
        row(f"{gain:.0%}", sum(verdict == "faster" for verdict, _ in outcomes), credited[True], credited[False])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=500, help="for each row; default: 500")
    sweeps = parser.parse_args().sweeps
    objectives(sweeps)
    print()
    hurried(sweeps)
    print()
    varying_builds(sweeps)


if __name__ == "__main__":
    main()
