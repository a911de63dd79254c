"""Routes share a timing cache only where the probe has seen that it hides nothing."""

import itertools
import json
import os
from pathlib import Path

import pytest

from tests.standins.trt_setup import plan_header
from tests.tuner.backends.trt import models
from tuner.backends.trt.backend import TensorRtBackend
from tuner.backends.trt.cache_probe import probe, probe_and_record
from tuner.backends.trt.identity import Kernels
from tuner.graph.model import read_interface
from tuner.settings import Settings


@pytest.fixture
def verdict(backend, tmp_path):
    def verdict():
        tensorrt = backend()
        return probe_and_record(*tensorrt.start(), tensorrt.settings, tmp_path)

    return verdict


def is_cached(built):
    return bool(plan_header(built.engine)["cached_timings"])


def cache_files():
    return list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.timings"))


def test_nothing_is_shared_before_the_probe_and_every_routes_timings_after_it(build, verdict):
    build()
    assert not is_cached(build("-copy_ppg=off")) and not cache_files()
    assert verdict().is_safe
    build()
    build("-tactic:splitk=off")
    for route in ("-precision:a=fp16", "-builder:max_aux_streams=2"):
        assert plan_header(build(route).engine)["cached_timings"] == ["", "-tactic:splitk=off"]


def test_a_rebuild_starts_afresh_and_the_default_route_forgets_earlier_sweeps(build, verdict):
    verdict()
    build()
    assert [is_cached(build("-copy_ppg=off")) for _ in range(2)] == [True, False]
    build("-builder:optimization_level=1")
    assert not is_cached(build("-copy_ppg=on -builder:tf32=on -precision:a=keep")) and len(cache_files()) == 1
    assert plan_header(build("-copy_ppg=off").engine)["cached_timings"] == [""]


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        ({"cache_hides": "everything"}, "hides what -tactic:splitk=off changes"),
        # The knobs of generated code still work here, and must not carry the verdict.
        ({"cache_hides": "tactics"}, "hides what -tactic:splitk=off changes"),
        ({"knobs": ["-kgen:vectorization", "-kgen:sigmoid_approx"]}, "no knob changed a choice of tactic"),
        ({"obeys_route": False}, "no knob changed"),
        ({"inspector": "opaque"}, "the inspector does not show"),
        ({"effects": {"-builder:optimization_level=3": {"fail": "no kernels"}}}, "did not build"),
    ],
)
def test_without_proof_nothing_is_shared(build, verdict, device, scenario, reason):
    device.reset(**scenario)
    found = verdict()
    assert not found.is_safe and reason in found.reason
    device.reset()
    build()
    assert not is_cached(build("-copy_ppg=off"))


def test_the_verdict_is_for_one_gpu_and_one_environment(build, verdict, device, monkeypatch):
    verdict()
    for change in (lambda: monkeypatch.setenv("TRT_INTERNAL_OPTIONS", "x"), lambda: device.reset(model="Another")):
        change()
        build()
        assert not is_cached(build("-copy_ppg=off"))
        monkeypatch.delenv("TRT_INTERNAL_OPTIONS", raising=False)


@pytest.mark.parametrize(
    ("route", "flags"),
    [
        ("-builder:optimization_level=5", {}),
        ("", {"noBuilderCache": True}),
        ("", {"memPoolSize": "workspace:1"}),
        ("", {"setBuildRoute": "-copy_ppg=off"}),
    ],
)
def test_other_builder_settings_and_single_builds_start_afresh(build, verdict, route, flags):
    verdict()
    build()
    assert not is_cached(build(f"-copy_ppg=off {route}", **flags))


@pytest.mark.parametrize("spoil", [lambda path: path.write_bytes(b"junk"), lambda path: os.utime(path.parent, (0, 0))])
def test_a_damaged_or_old_cache_is_replaced(build, verdict, spoil):
    verdict()
    build()
    spoil(*cache_files())
    assert [is_cached(build(route)) for route in ("-copy_ppg=off", "-reshape_ppg=off")] == [False, True]


@pytest.mark.parametrize(("cache_hides", "is_safe"), [("tactics", False), ("nothing", True)])
def test_timings_that_go_either_way_by_luck_do_not_sway_the_verdict(verdict, device, cache_hides, is_safe):
    for seed in range(3):
        device.reset(cache_hides=cache_hides, luck=0.6, seed=seed)
        assert verdict().is_safe == is_safe


class Scripted:
    """A builder whose engines are given as (tactic, plan's size), by the route and the cache."""

    cache = b"timings"

    def __init__(self, engine):
        self._engine = engine

    def kernels(self, route, cache=b""):
        tactic, size = self._engine(route, cache)
        return Kernels([{"LayerType": "gemm", "TacticName": tactic, "Metadata": "[ONNX Layer: a]"}], 0, 0, size)


def test_a_plan_that_only_holds_its_routes_text_proves_nothing():
    assert not probe(Scripted(lambda route, cache: ("a", len(str(route))))).is_safe


def test_a_cache_that_hides_only_how_a_kernel_is_compiled_is_unsafe():
    def engine(route, cache):
        return "b" if "-tactic:splitk" in route else "a", int("-kgen:sigmoid_approx" in route and not cache)

    assert "hides what -kgen:sigmoid_approx=off" in probe(Scripted(engine)).reason


def test_a_build_that_differed_by_luck_is_not_held_against_the_cache():
    luck = iter(["lucky"])

    def engine(route, cache):
        if "-tactic:splitk" in route:
            return "b", 0
        return next(luck, "a") if route and not cache else "a", 0

    assert probe(Scripted(engine)).is_safe


def test_a_cache_that_does_not_repeat_the_default_proves_nothing():
    tactics = itertools.count()
    assert "does not repeat" in probe(Scripted(lambda route, cache: (f"tactic {next(tactics)}", 0))).reason


def test_a_default_sweep_probes_once_and_then_shares(simulate, tune, tmp_path):
    simulate(knobs=["-tactic:splitk"], gpu_ms=2, build_log=str(tmp_path / "builds"))
    models.dense(tmp_path / "model.onnx")
    fixed = ["--builderOptimizationLevel=3", "--noTF32", "--maxAuxStreams=0", "--sparsity=disable"]
    counts = []
    for _ in range(2):
        tune("--onnx=model.onnx", "--overwrite", *fixed)
        builds = list(map(json.loads, (tmp_path / "builds").read_text().splitlines()))
        counts.append(sum(build["node"].startswith("probe") for build in builds))
    assert counts[0] == counts[1] > 0
    own = {(build["route"], build["has_cache"]) for build in builds if build["node"] == "dense"}
    assert {("", False), ("-tactic:splitk=off", True)} <= own


@pytest.mark.parametrize("budget", [{"maxTrials": 3}, {"tuningTimeOut": 60}, {"tuningTimeOut": 0}])
def test_a_short_sweep_spends_nothing_on_the_probe_but_heeds_its_verdict(backend, verdict, tmp_path, budget):
    model = models.dense(tmp_path / "model.onnx")
    assert backend(**budget).inspect(model, read_interface(model)).notes == ()
    verdict()
    assert "Routes share a timing cache" in backend(**budget).inspect(model, read_interface(model)).notes[-1]


def test_a_probe_that_crashes_costs_a_note_and_no_sweep(simulate, tmp_path):
    simulate(effects={"-tactic:splitk=off": {"crash": "Assertion failed"}})
    model = models.dense(tmp_path / "model.onnx")
    assert "the probe did not finish" in TensorRtBackend(Settings()).inspect(model, read_interface(model)).notes[-1]


def test_a_cache_folder_that_cannot_be_written_costs_a_note(backend, monkeypatch, tmp_path):
    model = models.dense(tmp_path / "model.onnx")
    monkeypatch.setenv("XDG_CACHE_HOME", str(model))
    assert "Set XDG_CACHE_HOME" in backend().inspect(model, read_interface(model)).notes[-1]
