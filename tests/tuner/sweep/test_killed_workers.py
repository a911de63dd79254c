"""A worker that is killed from outside, or a deadline, says nothing about a route."""

import contextlib
import random
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.standins.rig import on

TWO = "--tuneBuildRoutes=-a=* -b=*"


def unfinished(rig, cli, *flags):
    cli(*rig.sweep(TWO, *flags))
    rig.cache.write_text("".join(rig.cache.read_text().splitlines(keepends=True)[:-1]))


def kill_a_worker(delay, done, killed):
    """The first that is at work after the delay. Workers are the children of a fork server."""
    servers = psutil.Process().children()
    done.wait(delay)
    while not done.wait(0.001):
        with contextlib.suppress(psutil.Error, OSError):
            for server in servers:
                for pid in Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split():
                    psutil.Process(int(pid)).kill()
                    killed.append(pid)
                    return


@pytest.mark.parametrize("seed", range(4))
def test_one_worker_killed_at_a_random_moment_of_each_of_25_sweeps_changes_no_verdict(rig, cli, seed):
    chance, killed, noticed = random.Random(seed), [], set()
    rig.script(on("-a", time=0.5))
    command = rig.sweep("--tuneBuildRoutes=-a=*", "--overwrite", "--json")
    cli(*command)
    started = time.monotonic()
    cli(*command)
    seconds = time.monotonic() - started
    while len(killed) < 25:
        done = threading.Event()
        killer = threading.Thread(target=kill_a_worker, args=(chance.uniform(0, seconds), done, killed))
        killer.start()
        ran = cli(*command)
        done.set()
        killer.join()
        assert (ran.json["verdict"], ran.json["changes"], ran.json["trials"]["ok"]) == ("faster", {"-a": "on"}, 2), (
            ran.err
        )
        noticed.update(line for line in ran.err.splitlines() if "Trying again" in line)
    assert len(noticed) > 1


def test_a_worker_that_is_killed_each_time_leaves_the_sweep_unconfirmed_until_it_is_not(rig, cli):
    rig.script(on("-a", time=0.2))
    unfinished(rig, cli)
    rig.script(on("-a", time=0.2, pair="killed"))
    summary = cli("run", "--continue", "--json").json
    assert (summary["verdict"], summary["changes"], summary["trials"]["ok"]) == ("unconfirmed", {}, 3)
    assert "killed (SIGKILL" in summary["notes"][-1]
    rig.script(on("-a", time=0.2))
    assert cli("run", "--continue", "--json").json["speedup"] == pytest.approx(5)


def test_a_default_that_is_killed_each_time_is_unknown_not_broken(rig, cli):
    rig.script({"when": {"-a": "off", "-b": "off"}, "build": "killed"}, on("-a", time=0.5))
    summary = cli(*rig.sweep(TWO, "--json")).json
    assert (summary["verdict"], summary["speedup"], summary["contributions"]) == ("unconfirmed", None, {})
    assert "Nothing is known of the default" in summary["notes"][-1]
    rig.script(on("-a", time=0.5))
    summary = cli("run", "--continue", "--json").json
    assert (summary["verdict"], summary["speedup"]) == ("faster", pytest.approx(2))


def test_with_no_baseline_no_change_gets_a_figure(rig, cli):
    rig.script({"when": {"-a": "off"}, "build": "refuse"}, on("-b", time=0.5))
    said = cli(*rig.sweep(TWO, "--tuningSearch=full")).out
    assert said.startswith("No baseline") and "×" not in said


def test_the_time_limit_ends_confirming_too(rig, cli):
    rig.script(on("-a", time=0.5))
    unfinished(rig, cli)
    rig.script(on("-a", time=0.5, pair="hang"))
    summary = cli("run", "--continue", "--tuningTimeOut=4", "--trialTimeOut=500", "--saveEngine=e", "--json").json
    assert (summary["verdict"], summary["changes"], Path("e").is_file()) == ("unconfirmed", {}, True)
    assert "--tuningTimeOut ran out" in summary["notes"][-1]


def test_the_time_limit_ends_the_first_trial_too(rig, cli):
    rig.script({"build": "hang"})
    ran = cli(*rig.sweep(TWO, "--tuningTimeOut=3"))
    assert (ran.code, "--tuningTimeOut ran out at this step" in ran.err) == (2, True)
