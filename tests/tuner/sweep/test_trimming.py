"""The winner keeps only the changes that count, and their credits agree with the whole."""

import math
import random
import re
from dataclasses import replace
from itertools import chain, repeat
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest

from routes.route import Route
from routes.searches.adaptive import Adaptive
from tests.standins.rig import on
from tuner.backends import BACKENDS
from tuner.core.errors import OutOfTimeError
from tuner.subject.sections import REST, partition
from tuner.sweep.progress_lines import trial_line

KNOBS = {f"-k{n}": ["off", "on"] for n in range(16)}
GAINS = on("-k3", time=0.5), on("-k11", time=0.8)


def test_the_winner_has_no_idle_change_and_its_credits_multiply_to_the_whole(rig, cli):
    rig.script(*GAINS, knobs=KNOBS, noise=0.01)
    ran = cli(*rig.sweep("--maxTrials=25", "--iterations=20", "--json"))
    summary, credits = ran.json, ran.json["credits"]
    assert summary["changes"] == {"-k3": "on", "-k11": "on"} and len(set(rig.builds)) <= 25
    assert math.prod(each["speedup"] for each in credits) == pytest.approx(summary["speedup"])
    for each, truth in zip(credits, (2, 1.25), strict=True):
        assert each["interval"][0] < truth < each["interval"][1] < 1.1 * truth and each["status"] == "shown"
    assert summary["contributions"]["-k3"] == {"value": "on", "speedup": credits[0]["speedup"], "measured": True}
    assert re.search(r"the best so far with(out)? -k", ran.err)


def test_the_progress_line_of_a_long_route_puts_what_is_new_first():
    baseline = Route.parse(" ".join(f"{name}=off" for name in KNOBS))
    routes = (baseline.with_changes({f"-k{n}": "on" for n in range(count)}) for count in (4, 5))
    entries = {route: SimpleNamespace(route=route, trial=SimpleNamespace(iter=1)) for route in routes}
    history = Mock(entries=entries, recipes={}, settings=SimpleNamespace(set_build_route=None))
    history.size_share.return_value = 0
    assert "5 changes, 1 of them new: -k4=on -k0=on" in repr(trial_line(history, [*entries.values()][-1]))


def test_a_sweep_cut_while_trimming_builds_nothing_twice_and_ends_alike(rig, cli):
    rig.script(*GAINS, knobs=KNOBS)
    whole = cli(*rig.sweep("--maxTrials=10", "--json")).json
    lines, kinds = rig.cache.read_text().splitlines(keepends=True), [row["kind"] for row in rig.rows()]
    routes = [row["build_route"] for row in rig.rows("trial")]
    first = kinds.index("trimming")
    assert kinds[first + 1] == "trial"
    rig.cache.write_text("".join(lines[: first + 2]))
    again = cli("run", "--continue", "--json").json
    assert (again["changes"], again["credits"]) == (whole["changes"], whole["credits"])
    assert list(dict.fromkeys(row["build_route"] for row in rig.rows("trial"))) == list(dict.fromkeys(routes))


def test_a_change_that_cannot_be_told_from_noise_is_said_to_be_so(rig, cli):
    rig.script(on("-a", time=0.5), on("-b", time=0.988))
    said = cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=*", "--tuningSearch=full")).out
    assert re.search(r"-a=on +gives 2.00× \(1.9\d to 2.0\d\)\n +-b=on .*cannot be told from noise", said)


def test_a_regions_time_takes_in_the_light_nodes_between_its_operators():
    parts = partition(["conv1", "relu1", "conv2", "relu2", "conv3"], {"a": ["conv1", "conv2"], "b": ["conv3"]})
    assert list(parts.values()) == ["a", "a", "a", REST, "b"]


def test_builds_that_trimming_has_no_use_for_go_back_to_the_search(rig, cli):
    rig.script(knobs=KNOBS)
    assert cli(*rig.sweep("--maxTrials=5", "--json")).json["verdict"] == "keep-default"
    assert len(rig.builds) == len(set(rig.builds)) == 5


def sweep_of(rig, cli, routes, *flags, knobs=KNOBS):
    """The summary of an adaptive sweep whose search asks for these routes, given by the knobs that they turn on."""
    baseline = Route.parse(" ".join(f"{name}=off" for name in knobs))
    asked = (baseline.with_changes(dict.fromkeys(route.split(), "on")) for route in routes)
    with patch.object(Adaptive, "_modelled_route", side_effect=chain(asked, repeat(None))):
        return cli(*rig.sweep("--json", *flags)).json


@pytest.mark.parametrize(("budget", "changes", "builds"), [(20, 1, 5), (3, 3, 3)])
def test_a_finalist_that_wins_untrimmed_is_trimmed_while_builds_are_left(
    rig, cli, monkeypatch, budget, changes, builds
):
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: 0.5)
    knobs = KNOBS | {"-ort:threads": ["off", "on"]}
    rig.script(on("-ort:threads", time=0.4), on("-k3", time=0.5), knobs=knobs)
    summary = sweep_of(rig, cli, ["-ort:threads", "-k3 -k4 -k5"], f"--maxTrials={budget}", knobs=knobs)
    assert (summary["verdict"], summary["changes"]["-k3"], len(summary["changes"])) == ("faster", "on", changes)
    assert len(rig.builds) == len(set(rig.builds)) <= builds


def test_a_confirmed_winner_stands_where_its_trimming_is_cut_short(rig, cli, monkeypatch):
    monkeypatch.setattr("tuner.sweep.verdict.trim_confirmed", Mock(side_effect=OutOfTimeError("late")))
    rig.script(on("-k3", time=0.989), knobs=KNOBS)
    summary = sweep_of(rig, cli, ["-k3 -k4 -k5"], "--saveEngine=best.onnx")
    assert (summary["verdict"], len(summary["changes"]), summary["complete"]) == ("faster", 3, False)


@pytest.mark.parametrize("fault", [{"build": "refuse"}, {"error": 1}])
def test_the_winner_is_trimmed_also_where_the_default_cannot_be_used(rig, cli, fault):
    rig.script({"when": {"-k1": "off"}, **fault}, on("-k3", time=0.5), knobs=KNOBS)
    summary = sweep_of(rig, cli, ["-k0 -k1 -k2 -k3 -k4"], "--accuracyThreshold=0.01")
    assert (summary["verdict"], list(summary["changes"])) == ("no-baseline", ["-k1", "-k3"])


def test_a_gain_that_only_confirming_shows_is_trimmed_too(rig, cli):
    rig.script(on("-k3", time=0.989), knobs=KNOBS)
    summary = sweep_of(rig, cli, ["-k3 -k4 -k5"])
    assert (summary["verdict"], summary["changes"]) == ("faster", {"-k3": "on"})


def test_the_minimal_route_is_not_built_again_for_its_engine(rig, cli):
    rig.script(*GAINS, on("-k0", time=0.995), knobs=KNOBS)
    routes = ["-k0 -k3 -k11 -k1", "-k0 -k3 -k11 -k2", "-k0 -k3 -k11 -k4", "-k3 -k1 -k2 -k4", "-k11 -k1 -k2 -k4"]
    assert list(sweep_of(rig, cli, routes)["changes"]) == ["-k3", "-k11"]
    assert len(rig.builds) == len(set(rig.builds))
    assert len(list(rig.engines.glob("iter*"))) <= 2


def test_where_builds_are_seen_to_vary_little_a_small_gain_stays(rig, cli, monkeypatch):
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], builds_vary=True))
    rig.script(on("-k3", time=0.8), on("-k11", time=0.97), knobs=KNOBS)
    chance = random.Random(0)
    summary = sweep_of(rig, cli, [" ".join(chance.sample(list(KNOBS), 8)) for _ in range(21)])
    assert list(summary["changes"]) == ["-k3", "-k11"]
    assert [each["status"] for each in summary["credits"]] == ["shown", "shown"]


@pytest.mark.parametrize(("effect", "changes"), [({"lucky_once": 0.95}, 1), ({"time": 0.96}, 3)])
def test_changes_beyond_the_minimal_route_must_be_faster_when_built_again(rig, cli, monkeypatch, effect, changes):
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], builds_vary=True))
    rig.script(on("-k3", time=0.8), {"when": dict.fromkeys(["-k3", "-k4", "-k5"], "on"), **effect}, knobs=KNOBS)
    summary = sweep_of(rig, cli, ["-k3 -k4 -k5"])
    assert (len(summary["changes"]), summary["changes"]["-k3"], summary["reproducible"]) == (changes, "on", True)


def test_two_gains_that_are_each_too_small_to_show_are_delivered_together(rig, cli):
    rig.script(on("-k3", time=0.989), on("-k4", time=0.989), knobs=KNOBS)
    summary = sweep_of(rig, cli, ["-k3 -k4"])
    assert (summary["verdict"], list(summary["changes"])) == ("faster", ["-k3", "-k4"])


def test_a_trimming_that_ran_out_of_builds_goes_on_with_a_larger_budget(rig, cli):
    rig.script(*GAINS, knobs=KNOBS)
    routes = [*(f"-k{n}" for n in (0, 1, 2, 4, 5, 6)), "-k3 -k9 -k11"]
    first = sweep_of(rig, cli, routes, "--maxTrials=8")
    assert list(first["changes"]) == ["-k3", "-k9", "-k11"]
    assert not any(each["measured"] for each in first["contributions"].values())
    cli("run", "--continue", "--maxTrials=10")
    assert len(set(rig.builds)) == 10


def test_a_change_that_is_only_needed_for_accuracy_is_not_shown_as_a_slowdown(rig, cli):
    both = {"-a": "on", "-b": "on"}
    rig.script({"when": both, "time": 0.5}, {"when": both | {"-c": "off"}, "error": 1})
    credits = cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=* -c=*", "--tuningSearch=full", "--json")).json["credits"]
    assert [each["speedup"] for each in credits] == pytest.approx([2**0.5, 2**0.5, 1], rel=0.01)
    assert (credits[-1]["changes"], credits[-1]["status"]) == ({"-c": "on"}, "needed")


def test_the_search_does_not_stop_before_it_has_built_every_value_of_a_long_list(rig, cli):
    rig.script({"when": {"-t": "29"}, "time": 0.5}, knobs={"-t": [str(value) for value in range(40)]})
    assert cli(*rig.sweep("--maxTrials=100", "--seed=1", "--json")).json["changes"] == {"-t": "29"}
