"""100 seeded kills of real tuner processes: five sweeps, each killed 20 times on its way to the end."""

import random
import time

import psutil
import pytest

from tests.standins.rig import on, wait_until
from tests.tuner.sweep.test_faults import is_gone

KILLS = 20
KNOBS = {f"-k{n}": ["off", "on"] for n in range(24)}
GAINS = [on("-k1", time=0.9), on("-k7", time=0.8), on("-k9", time=0.95), on("-k11", time=0.85)]
TRAPS = [on("-k3", time=0.5, error=1), on("-k5", build="segfault")]
ROUTES = 1 + len(KNOBS) + 2 ** len(GAINS) - 1 - len(GAINS)
SCAN = 1 + len(KNOBS)


def finished_routes(rig):
    lines = rig.cache.read_text().split("\n")[1:-1] if rig.cache.exists() else []
    return [line.split('"build_route": "')[1].split('"')[0] for line in lines if '"kind": "trial"' in line]


@pytest.mark.parametrize("seed", range(5))
def test_a_sweep_killed_again_and_again_repeats_no_finished_build_and_finds_the_same_winner(rig, cli, seed):
    chance = random.Random(seed)
    rig.script(*GAINS, *TRAPS, knobs=KNOBS, build_seconds=0.02)
    command = rig.sweep("--tuneBuildRoutes=-.*=*", "--tuningSearch=mixed", "--continue", "--saveEngine=best.onnx")
    # Each kill comes a random moment after the sweep has got this far. The last ones fall in the confirmation.
    marks = [0, *sorted(chance.sample(range(1, ROUTES - 3), KILLS - 5)), ROUTES - 3, ROUTES, ROUTES, ROUTES]
    stages = set()
    for mark in marks:
        finished, builds = finished_routes(rig), len(rig.builds)
        with rig.start(*command) as tuner:
            for line in tuner.stderr:
                at_work = line.startswith(("trial", "Continuing")) and len(finished_routes(rig)) >= mark
                if mark == 0 or at_work:
                    break
            time.sleep(chance.uniform(0, 0.04))
            family = psutil.Process(tuner.pid).children(recursive=True)
            tuner.kill()
        wait_until(lambda family=family: all(map(is_gone, family)))
        now = finished_routes(rig)
        assert now[: len(finished)] == finished
        assert not set(rig.builds[builds:]) & set(finished)
        assert len(set(rig.builds[builds:]) - set(now)) <= 1
        stages.add("scan" if len(now) < SCAN else "combine" if len(now) < ROUTES else "confirm")
    summary = cli(*command, "--json").json
    assert stages == {"scan", "combine", "confirm"}
    assert summary["changes"] == {name: "on" for rule in GAINS for name in rule["when"]}
    assert len(finished_routes(rig)) == len(set(finished_routes(rig))) == ROUTES
    assert len(rig.builds) <= ROUTES + KILLS
