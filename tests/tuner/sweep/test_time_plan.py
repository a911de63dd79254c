"""Sweeps under a time limit, on a simulated clock."""

import re
from dataclasses import replace
from time import monotonic
from types import SimpleNamespace

import pytest

from tests.standins.rig import on
from tests.standins.slow_machine import SlowMachine
from tests.tuner.backends.ort import models
from tests.tuner.sweep.test_sweep import save_samples
from tuner.measure.timing.pairing import TimingEffort
from tuner.sweep.rules.time_plan import Costs, Effort, confirming_seconds
from tuner.sweep.search_clock import SearchClock

KNOBS = {f"-k{n}": ["off", "on"] for n in range(30)}
LAST, NEXT_TO_LAST = "-k29", "-k28"
"""A scan starts with these."""


@pytest.fixture
def sweep(rig, cli, monkeypatch):
    machine = SlowMachine(monkeypatch)
    samples = save_samples(rig.folder / "samples", range(1, 10))
    rig.script(on(LAST, time=0.5), on(NEXT_TO_LAST, time=0.8), knobs=KNOBS)

    def run(limit, *flags):
        machine.now = 0.0
        ran = cli("run", f"--model={rig.model}", samples, f"--tuningTimeOut={limit}", "--overwrite", *flags)
        ran.seconds = machine.now
        return ran

    return run


def test_a_limit_that_is_too_short_names_one_that_ends_in_a_confirmed_answer(sweep):
    short = sweep(600, "--tuningSearch=fast")
    assert short.out.startswith("Unconfirmed")
    needed = int(re.search(r"needs about (\d+) s", short.out)[1])
    assert needed < 2000, "with the usual effort, confirming alone takes over 5,000 s"
    enough = sweep(needed, "--tuningSearch=fast", "--json")
    assert (enough.json["verdict"], enough.json["changes"]) == ("faster", {LAST: "on"})
    assert enough.seconds <= needed
    assert "2 shapes stood for the samples' traffic, in place of 6" in " ".join(enough.json["notes"])


@pytest.mark.parametrize("search", ["mixed", "mixed-fast"])
def test_a_scan_that_does_not_fit_leaves_time_to_combine(sweep, search):
    ran = sweep(4000, f"--tuningSearch={search}")
    assert ran.out.startswith("Faster: 2.500×")
    assert "--tuningTimeOut ended the search after" in ran.out.splitlines()[1]
    assert ran.seconds <= 4000
    promised = int(re.search(r"up to (\d+) more", ran.err)[1])
    built = ran.err.count("\ntrial ") - 1
    assert built <= promised <= 1.5 * built, "of the 60 and more that the search has"


@pytest.mark.parametrize(("rule", "fewer"), [("lInf", True), ("l0", False)])
def test_trials_get_fewer_samples_unless_the_loss_counts_and_the_winner_gets_all(rig, cli, monkeypatch, rule, fewer):
    SlowMachine(monkeypatch)
    wrong_on_one = on(LAST, time=0.4, error=1, only_where_x_starts=1)
    rig.script(wrong_on_one, on(NEXT_TO_LAST, time=0.8), knobs=KNOBS)
    flags = [save_samples(rig.folder / "samples", [1] * 120), f"--accuracyAlgorithm={rule}", "--accuracyThreshold=0.01"]
    expression = f"--tuneBuildRoutes=-k1=* -k2=* {NEXT_TO_LAST}=* {LAST}=*"
    summary = cli("run", f"--model={rig.model}", expression, *flags, "--tuningTimeOut=4000", "--json").json
    assert (summary["verdict"], summary["changes"]) == ("faster", {NEXT_TO_LAST: "on"})
    assert rig.rows("trial")[1]["status"] == ("ok" if fewer else "inaccurate"), "only the second look can see it"
    assert any("of the 120 samples" in note for note in summary["notes"]) == fewer


def test_a_dry_run_estimates_the_time_from_one_run_and_then_from_the_cache(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["run", f"--model={models.chain(tmp_path / 'm.onnx')}", "--backend=onnxruntime", "--duration=0"]
    flags += ["--tuneBuildRoutes=-ort:level=*", "--warmUp=0"]
    ran = cli(*flags, "--dryRun", "--tuningTimeOut=0.01", "--json")
    time = ran.json["time"]
    assert time["basis"] == "run" and time["seconds"] >= ran.json["count"] * time["seconds_per_route"] > 0
    assert "--tuningTimeOut looks too short" in cli(*flags, "--dryRun", "--tuningTimeOut=0.01").err
    cli(*flags, "--maxTrials=1")
    assert cli(*flags, "--dryRun", "--json").json["time"]["basis"] == "cache"


def test_a_limit_with_room_to_spare_takes_nothing_away(sweep):
    summary = sweep(10**6, f"--tuneBuildRoutes={LAST}=*", "--json").json
    assert (summary["complete"], summary["shortfall"], len(summary["shapes"])) == (True, None, 8)
    assert not any("--tuningTimeOut" in note for note in summary["notes"])


@pytest.mark.parametrize("budget", ["--maxTrials=1", "--tuningTimeOut=0"])
def test_a_sweep_that_tried_nothing_says_so_and_saves_no_route(rig, cli, budget):
    ran = cli(*rig.sweep(budget, "--saveRoute=route.yaml"))
    assert ran.out.startswith("Unconfirmed: nothing but the default was tried")
    assert not (rig.folder / "route.yaml").exists()
    flag = budget.partition("=")[0]
    assert ran.out.splitlines()[1].startswith(flag)
    cli("report", rig.cache, "--html=report.html")
    assert ran.out.splitlines()[1].split(".")[0] in (rig.folder / "report.html").read_text()
    assert cli("run", "--continue", f"{flag}=-1", "--json").json["verdict"] == "keep-default"
    assert (rig.folder / "route.yaml").exists()


def test_time_is_held_back_for_a_whole_check_only_of_finalists_that_need_one():
    costs = Costs(build=1, load=0, sample=0.1, reading=0.01, samples=1000)
    effort = Effort(TimingEffort(warm_up_ms=0, pairs=5, seconds=0), shapes=1)
    assert confirming_seconds(costs, effort, 3, is_sustained=False) < 15
    assert confirming_seconds(costs, effort, 3, is_sustained=False, are_checked=False) > 300
    assert confirming_seconds(costs, replace(effort, samples=90), 3, is_sustained=False) > 300


def test_hints_get_no_time_where_one_of_them_would_cost_the_trial_that_they_guide():
    def seconds(left):
        budget = SimpleNamespace(
            builds=SimpleNamespace(kept_to_trim=0),
            deadline=monotonic() + left,
            least_seconds_to_confirm=lambda: 3000,
            trial_seconds=lambda: 1600,
        )
        clock = SearchClock(SimpleNamespace(budget=budget))
        return clock.seconds_to_spare(), clock.seconds_for_hints()

    spare, for_hints = seconds(5000)
    assert for_hints < 0 < spare
    assert seconds(9000)[1] > 0
