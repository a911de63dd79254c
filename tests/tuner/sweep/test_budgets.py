"""What a sweep does when a budget or a busy machine limits it."""

import time
from types import SimpleNamespace

import pytest

from tests.standins.rig import on


def test_adaptive_plans_for_the_builds_that_a_time_limit_allows(rig, cli, monkeypatch):
    rig.script(on("-k7", time=0.5), knobs={f"-k{n}": ["off", "on"] for n in range(60)})
    start = time.monotonic()
    clock = SimpleNamespace(monotonic=lambda: start + 1000 * len(rig.rows("trial")))
    monkeypatch.setattr("tuner.sweep.search_clock.time", clock)
    summary = cli(*rig.sweep("--tuningTimeOut=14500", "--json")).json
    assert (summary["changes"], summary["complete"]) == ({"-k7": "on"}, False)
    assert len(rig.rows("trial")) <= 14
    assert summary["shortfall"]["flag"] == "tuningTimeOut"


def test_time_that_trimming_has_no_use_for_goes_back_to_the_search(rig, cli, monkeypatch):
    rig.script(knobs={f"-k{n}": ["off", "on"] for n in range(60)})
    start = time.monotonic()
    clock = SimpleNamespace(monotonic=lambda: start + 1000 * len(rig.rows("trial")))
    monkeypatch.setattr("tuner.sweep.search_clock.time", clock)
    cli(*rig.sweep("--tuningTimeOut=10500"))
    assert len(rig.rows("trial")) == 10


@pytest.mark.parametrize(("budget", "complete"), [(2, False), (3, True)])
def test_a_default_outside_the_lists_counts_towards_the_budget(rig, cli, budget, complete):
    rig.script(knobs={"-a": ["0", "1", "2"]})
    ran = cli(*rig.sweep("--tuneBuildRoutes=-a=[1|2]", "--tuningSearch=full", f"--maxTrials={budget}", "--json"))
    assert ran.json["complete"] is complete


def test_under_load_a_gain_that_needs_no_threading_change_is_still_delivered(rig, cli, monkeypatch):
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: 0.5)
    threads = [{"when": {"-ort:threads": count}, "time": 0.5} for count in "124"]
    rig.script(*threads, on("-a", time=0.8), knobs={"-ort:threads": ["auto", *"124"], "-a": ["off", "on"]})
    summary = cli(*rig.sweep("--tuningSearch=full", "--json")).json
    assert (summary["verdict"], summary["changes"]) == ("faster", {"-a": "on"})
    assert summary["speedup"] == pytest.approx(1.25)
