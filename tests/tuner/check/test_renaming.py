"""A route's regions in a model whose structure has changed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from routes import parse
from routes.route import Route
from tests.standins.rig import QUICK, ROOT
from tests.tuner.data.samples.cases import parse_model
from tuner.check.renaming import follow
from tuner.precision.region import Region
from tuner.store.route_file import read_route

A, B, C = (f"-precision:{name}" for name in "abc")


def followed(signatures, successors=None):
    """The route has A in int8 and B in w8, and each was recorded with its own name as its signature."""
    default = Route({})
    route = default.with_changes({B: "w8", A: "int8"})
    recorded = read_route(ROOT / "configs/knapsack.route.yaml")
    recorded = replace(recorded, default=default, route=route, regions={A: A, B: B})
    now = follow(recorded, [Region(name, (), (), "", 0, each) for name, each in signatures.items()], successors or {})
    return dict(now.recorded.route), now.notes, now.gone


def test_regions_that_swap_names_keep_their_values():
    route, _, gone = followed({A: B, B: A})
    assert (route, gone) == ({B: "int8", A: "w8"}, [])


def test_a_lost_region_does_not_take_over_the_one_that_now_has_its_name():
    route, _, gone = followed({A: B, C: "new"})
    assert (route, gone) == ({A: "w8"}, [A])


def test_a_name_that_now_holds_another_structure_is_checked_with_a_note():
    route, [note], gone = followed({A: "new", B: B})
    assert (route, gone) == ({A: "int8", B: "w8"}, []) and note.startswith(f"{A} no longer has the structure")


def test_a_region_that_is_now_several_gives_its_value_to_each_unless_a_part_has_its_own():
    route, _, gone = followed({C: "new", "-precision:d": B}, {A: (C, "-precision:d")})
    assert (route, gone) == ({C: "int8", "-precision:d": "w8"}, [])


def test_no_other_region_is_suggested_for_one_that_is_gone(cli, tmp_path, monkeypatch):
    def export(width):
        graph = f"g (float[2,64] x) => (float[2,{width}] y) {{ y = MatMul(x, w) }}"
        parse_model(tmp_path, graph, w=np.random.default_rng(0).standard_normal((64, width), "f"))

    monkeypatch.chdir(tmp_path)
    export(64)
    flags = ["--backend=onnxruntime", "--setBuildRoute=-precision:.*=int8", "--accuracyThreshold=inf", *QUICK]
    assert cli("run", "--model=model.onnx", *flags, "--saveRoute=route.yaml").code == 0
    assert "matmul_64x64" in Path("route.yaml").read_text()
    export(96)
    [reason] = cli("check", "route.yaml", "--json").json["reasons"]
    assert reason["code"] == "knob-gone" and "structure" in reason["message"] and "64x96" not in reason["message"]


def test_a_retune_searches_renamed_regions_that_the_route_left_alone(cli, tmp_path, monkeypatch):
    def export(first, second):
        nodes = f'["/{first}/MatMul"] h = MatMul(x, v) ["/{second}/MatMul"] y = MatMul(h, w)'
        draw = np.random.default_rng(0).standard_normal
        graph = f"g (float[2,64] x) => (float[2,32] y) {{ {nodes} }}"
        parse_model(tmp_path, graph, v=draw((64, 96), "f"), w=draw((96, 32), "f"))

    monkeypatch.chdir(tmp_path)
    export("up", "down")
    flags = ["--backend=onnxruntime", "--accuracyThreshold=inf", "--saveRoute=route.yaml", *QUICK]
    flags.append("--accuracyConfidence=0")
    assert cli("run", "--model=model.onnx", "--tuneBuildRoutes=-precision:up=[keep|int8]", *flags).code == 0
    export("grow", "shrink")
    searched = []
    monkeypatch.setattr("tuner.check.run.RouteCheck.run", lambda check, *_: check._report.add("inaccurate", "It is."))
    monkeypatch.setattr(
        "tuner.check.run.retune",
        lambda recorded, knobs, *_: searched.append(parse(recorded.settings.tune_build_routes, knobs).choices),
    )
    assert cli("check", "route.yaml", "--retune").code == 1
    assert [list(choices) for choices in searched] == [["-precision:grow"]]


def test_a_lost_region_that_only_the_expression_names_is_no_regression_and_gives_up_its_name():
    recorded = read_route(ROOT / "configs/knapsack.route.yaml")
    settings = replace(recorded.settings, tune_build_routes=f"{A}=[keep|int8] {B}=[keep|w8]")
    recorded = replace(recorded, settings=settings, regions={A: A, B: B})
    now = follow(recorded, [Region(A, (), (), "", 0, B)], {})
    assert (now.recorded.settings.tune_build_routes.split(), now.gone) == ([f"{A}=[keep|w8]"], [])
