"""Precision routes outlive a new export, a new ε and a new release."""

import json
from itertools import takewhile
from pathlib import Path

import onnx
import pytest

from tests.standins.rig import QUICK
from tests.test_manual import furnish
from tests.tuner.backends.ort import models
from tuner.store.reading import read_cache
from tuner.sweep.hints import current_hints

SEARCH = ["--tunePrecision", "--accuracyConfidence=0"]
RULE = ["--model=model.onnx", "--loadInputs=samples", "--accuracyAlgorithm=cos", "--backend=onnxruntime", *QUICK]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_recipes(monkeypatch):
    """So that the hints are measured right after the default."""
    for step in ("next_likely", "next_unlikely"):
        monkeypatch.setattr(f"tuner.sweep.rules.recipes.{step}", lambda *_, **__: None)


def name_nodes(names):
    model = onnx.load("model.onnx")
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    onnx.save(model, "model.onnx")


def regions(cli):
    return [each["option"] for each in cli("knobs", "precision:", "--model=model.onnx", "--json").json["tuner_options"]]


def test_a_route_file_follows_its_regions_to_their_new_names(cli):
    name_nodes(f"/layers.{n}/dense/MatMul" for n in range(4))
    before = regions(cli)
    route = f"--setBuildRoute={before[1]}=int8"
    assert cli("run", *RULE, "--accuracyThreshold=0.01", route, "--saveRoute=route.yaml").code == 0
    [first] = cli("check", "route.yaml", "--json").json["files"]
    name_nodes(f"node_linear_{n}" for n in range(4))
    after = regions(cli)
    assert before[1] not in after
    [second] = cli("check", "route.yaml", "--json").json["files"]
    assert (second["verdict"], second["route"], second["loss"]) == ("pass", f"{after[1]}=int8", first["loss"])
    assert f"{before[1]} is now called {after[1]}" in second["notes"][0]


def test_a_search_starts_from_each_regions_time_and_loss_and_goes_on_under_another_epsilon(cli, no_recipes):
    assert cli("run", *RULE, "--accuracyThreshold=1e-5", *SEARCH, "--maxTrials=2").code == 0
    history = read_cache(Path("model.tuning.jsonl"))
    hints, parts = current_hints(history), history.default.trial.parts
    assert sum(parts.values()) == pytest.approx(1, abs=1e-3) and len(parts) == 4
    for region, share in parts.items():
        assert hints[f"{region}=int8_token"]["saving"] < hints[f"{region}=int8"]["saving"] < share
        assert hints[f"{region}=int8"]["loss"] > 1
    assert hints["-ort:level=none"]["saving"] < 0
    assert cli("run", "--continue", "--accuracyThreshold=0.1", "--maxTrials=3").code == 0
    later = current_hints(read_cache(history.path))
    for region in parts:
        assert later[f"{region}=int8"]["loss"] == pytest.approx(1e-4 * hints[f"{region}=int8"]["loss"])


def test_a_sweep_cut_during_its_first_build_keeps_the_losses_that_it_measured(cli, no_recipes):
    assert cli("run", *RULE, "--accuracyThreshold=1e-5", *SEARCH, "--maxTrials=1").code == 0
    cache = Path("model.tuning.jsonl")
    cache.write_text(
        "".join(takewhile(lambda line: json.loads(line)["kind"] != "trial", cache.read_text().splitlines(True)))
    )
    assert cli("run", "--continue", "--maxTrials=2").code == 0
    hints = current_hints(read_cache(cache))
    assert [{"loss", "saving"} <= set(hint) for name, hint in hints.items() if name.endswith("=int8")] == [True] * 4


@pytest.mark.parametrize(("rows", "pays"), [(1, True), (256, False)])
def test_narrow_weights_are_expected_to_pay_only_at_few_rows(cli, no_recipes, rows, pays):
    models.chain(Path("wide.onnx"), (64,) * 4)
    flags = "--model=wide.onnx", "--accuracyAlgorithm=top1", "--accuracyThreshold=0.5", "--backend=onnxruntime"
    assert cli("run", *flags, *QUICK, f"--shapes={rows}x64", *SEARCH, "--maxTrials=2").code == 0
    hints = current_hints(read_cache(Path("wide.tuning.jsonl")))
    narrow, narrower = ([hint for name, hint in hints.items() if name.endswith(end)] for end in ("=w8", "=w4"))
    assert narrow and all((hint["saving"] > 0) is pays for hint in narrow)
    # Few answers change, if any, and yet the formats are ranked.
    assert not pays or all(0 < one["loss"] < other["loss"] for one, other in zip(narrow, narrower, strict=True))
