"""The winner keeps only the changes that count, and their credits agree with the whole."""

import math
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from routes.route import Route
from tests.standins.rig import on
from tuner.measure.layers import REST, partition
from tuner.sweep.searching import trial_line

KNOBS = {f"-k{n}": ["off", "on"] for n in range(16)}
GAINS = on("-k3", time=0.5), on("-k11", time=0.8)


def test_the_winner_has_no_idle_change_and_its_credits_multiply_to_the_whole(rig, cli):
    rig.script(*GAINS, knobs=KNOBS, noise=0.01)
    ran = cli(*rig.sweep("--maxTrials=25", "--iterations=20", "--json"))
    summary, credits = ran.json, ran.json["credits"]
    assert summary["changes"] == {"-k3": "on", "-k11": "on"} and len(rig.builds) <= 25
    assert math.prod(each["speedup"] for each in credits) == pytest.approx(summary["speedup"])
    for each, truth in zip(credits, (2, 1.25), strict=True):
        assert each["interval"][0] < truth < each["interval"][1] < 1.1 * truth and each["status"] == "shown"
    assert summary["contributions"]["-k3"] == {"value": "on", "speedup": credits[0]["speedup"], "measured": True}
    assert re.search(r"trial \d+ with(out)? -k", ran.err)


def test_the_progress_line_of_a_long_route_puts_what_is_new_first():
    baseline = Route.parse(" ".join(f"{name}=off" for name in KNOBS))
    routes = (baseline.with_changes({f"-k{n}": "on" for n in range(count)}) for count in (4, 5))
    entries = {route: SimpleNamespace(route=route, trial=SimpleNamespace(iter=1)) for route in routes}
    history = Mock(entries=entries, settings=SimpleNamespace(set_build_route=None))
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


def test_a_change_that_trimming_took_away_does_not_come_back_with_a_finalist(rig, cli):
    rig.script(on("-a", time=0.5), on("-b", time=0.988), knobs={name: ["off", "on"] for name in ("-a", "-b")})
    summary = cli(*rig.sweep("--tuningSearch=adaptive", "--json")).json
    assert summary["changes"] == {"-a": "on"} and len(rig.rows("result")[0]["finalists"]) <= 2


def test_a_regions_time_takes_in_the_light_nodes_between_its_operators():
    parts = partition(["conv1", "relu1", "conv2", "relu2", "conv3"], {"a": ["conv1", "conv2"], "b": ["conv3"]})
    assert list(parts.values()) == ["a", "a", "a", REST, "b"]
