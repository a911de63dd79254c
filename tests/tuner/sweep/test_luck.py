"""Where builds vary, a file's luck is not credited to its route."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.standins.rig import on
from tuner.backends import BACKENDS
from tuner.measure.timing.luck import route_is_faster

ALL = "--tuneBuildRoutes=-.*=*"


@pytest.fixture
def varying(rig, monkeypatch):
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], builds_vary=True))


def credited(chance, factor):
    default, route = [], []
    while (found := route_is_faster(default, route)) is None:
        default.append(chance.lognormvariate(0, 0.015))
        route.append(factor * chance.lognormvariate(0, 0.015))
    return found


@pytest.mark.parametrize(("factor", "least", "most"), [(1, 0, 0.015), (0.9, 0.99, 1)])
def test_an_inert_route_is_hardly_ever_credited_and_a_good_one_nearly_always(factor, least, most):
    chance = random.Random(0)
    assert least <= sum(credited(chance, factor) for _ in range(3000)) / 3000 <= most


def test_a_lucky_file_is_delivered_but_its_route_is_neither_credited_nor_saved(rig, cli, varying):
    rig.script(on("-c", lucky_once=0.9))
    summary = cli(*rig.sweep(ALL, "--saveEngine=best.onnx", "--saveRoute=route.yaml", "--json")).json
    assert (summary["verdict"], summary["speedup"], summary["changes"]) == (
        "faster",
        pytest.approx(1 / 0.9),
        {"-c": "on"},
    )
    assert (summary["reproducible"], summary["contributions"]) == (False, {})
    assert "belongs to this file alone" in summary["notes"][-1] and '"-c": "on"' in Path("best.onnx").read_text()
    saved = yaml.safe_load(Path("route.yaml").read_text())
    assert (saved["route"], saved["measured"]["verdict"]) == ("", "keep-default")
    assert cli("check", "route.yaml", "--json").json["verdict"] == "pass"


def test_a_real_gain_is_credited_after_two_more_builds_of_each_and_never_built_again(rig, cli, varying):
    rig.script(on("-a", time=0.5), build_noise=0.001)
    summary = cli(*rig.sweep("--tuneBuildRoutes=-a=*", "--saveRoute=route.yaml", "--json")).json
    assert (summary["reproducible"], list(summary["contributions"]), len(rig.builds)) == (True, ["-a"], 6)
    rig.cache.write_text("".join(rig.cache.read_text().splitlines(keepends=True)[:-1]))
    assert (cli("run", "--continue", "--json").json["reproducible"], len(rig.builds)) == (True, 6)
    assert yaml.safe_load(Path("route.yaml").read_text())["route"] == "-a=on"
