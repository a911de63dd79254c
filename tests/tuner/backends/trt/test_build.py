"""Builds on the stand-in: settings reach the builder, and a route is proved to have been applied."""

import subprocess
import sys

import pytest

from tests.standins.trt_setup import plan_header
from tests.tuner.backends.trt import models
from tuner.backends.trt import output_watcher
from tuner.backends.trt.library import Log
from tuner.core.errors import BuildError
from tuner.core.tensors import Bounds


def test_defaults_are_those_of_trtexec(build):
    header = plan_header(build().engine)
    assert header["flags"] == ["TF32"]
    assert header["settings"]["builder_optimization_level"] == "3"
    assert header["settings"]["avg_timing_iterations"] == "8"
    assert header["settings"]["profiling_verbosity"].endswith("DETAILED")
    assert "max_aux_streams" not in header["settings"]


def test_every_flag_reaches_the_builder(build, device):
    device.scenario.devices = 2
    built = build(
        memPoolSize="workspace:1.5G,tacticSharedMem:48K",
        builderOptimizationLevel=5,
        noTF32=True,
        maxAuxStreams=7,
        sparsity="enable",
        tacticSources="-edge_mask_convolutions,+JIT_CONVOLUTIONS",
        hardwareCompatibilityLevel="ampere+",
        versionCompatible=True,
        refit=True,
        device=1,
    )
    header = plan_header(built.engine)
    assert header["flags"] == ["REFIT", "SPARSE_WEIGHTS", "VERSION_COMPATIBLE"]
    assert header["pools"] == {"WORKSPACE": 3 << 29, "TACTIC_SHARED_MEMORY": 48 << 10}
    assert (header["tactic_sources"], header["device"]) == (0b10, 1)
    settings = header["settings"]
    assert (settings["builder_optimization_level"], settings["max_aux_streams"]) == ("5", "7")
    assert settings["hardware_compatibility_level"].endswith("AMPERE_PLUS")


def test_builder_knobs_override_flags_and_only_native_knobs_reach_the_route(build):
    route = (
        "-builder:optimization_level=4 -copy_ppg=off -builder:tf32=off -builder:max_aux_streams=0 -precision:a=int8 "
        "-builder:sparsity=enable -builder:tiling_optimization_level=2 -builder:max_tactics=9 -builder:avg_timing=2"
    )
    built = build(route, builderOptimizationLevel=1)
    header = plan_header(built.engine)
    assert (header["route"], header["flags"], built.notes) == ("-copy_ppg=off", ["SPARSE_WEIGHTS"], ())
    names = ("builder_optimization_level", "max_aux_streams", "max_num_tactics", "avg_timing_iterations")
    assert [header["settings"][name] for name in names] == ["4", "0", "9", "2"]
    assert header["settings"]["tiling_optimization_level"].endswith("MODERATE")


def test_only_changes_are_sent_unless_an_expression_spells_values_out(build):
    route = "-copy_ppg=on -reshape_ppg=off"
    assert plan_header(build(route).engine)["route"] == "-reshape_ppg=off"
    assert plan_header(build("-copy_ppg=on").engine)["route"] == ""
    assert plan_header(build(route, tuneBuildRoutes="-copy_ppg=[on|off] -reshape_ppg=off").engine)["route"] == route


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        ("-copy_ppg=maybe", r"-copy_ppg takes \[on\|off\], not 'maybe'"),
        ("-cask_fusion:num_tactics=many", "takes int"),
        ("-no_such_knob=on", "'-no_such_knob' is not a valid knob"),
        ("-builder:optimization_level=9", "takes"),
        ("-builder:nothing=1", "not a knob"),
    ],
)
def test_a_bad_route_gives_no_engine(build, route, reason, tmp_path):
    with pytest.raises(BuildError, match=reason):
        build(route)
    assert not list(tmp_path.rglob("*.plan"))


@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_value_that_only_the_compiler_rejects_fails_the_build(build, device, descriptor, capfd):
    device.scenario.effects = {"-kgen:topk_algo=7": {"ignored": descriptor}}
    with pytest.raises(BuildError, match="ignored part of the route: -kgen:topk_algo=7 invalid compilation option"):
        build("-kgen:topk_algo=7")
    assert "invalid compilation option" in capfd.readouterr().err


def test_an_ignored_default_or_stale_environment_option_fails_no_build_and_hides_no_other(build, device, monkeypatch):
    monkeypatch.setenv("__LUNOWUD", "-retired:option=on")
    device.scenario.effects = {"-peep:max=0": {"ignored": 1}, "-kgen:topk_algo=7": {"ignored": 1}}
    assert build("-peep:max=0 -copy_ppg=off", setBuildRoute="-peep:max=0").notes == ()
    with pytest.raises(BuildError, match="ignored part of the route: -kgen:topk_algo=7 invalid"):
        build("-peep:max=0 -kgen:topk_algo=7", setBuildRoute="-peep:max=0")


def test_a_dropped_route_fails_the_build(build):
    with pytest.raises(BuildError, match="reads back as ''"):
        build("-copy_ppg=off", name="tensorrt-rtx")


def test_a_missing_echo_earns_a_note(build, device):
    device.scenario.echoes_route = False
    assert "did not log" in build("-copy_ppg=off").notes[0]


def test_the_watcher_passes_on_a_flood_and_finds_a_phrase_split_between_reads():
    flood = b"x" * ((1 << 20) - 7) + b"\nthe needle here\n" + b"another needle\n" * 50_000
    command = [sys.executable, output_watcher.__file__, "needle"]
    watcher = subprocess.run(command, input=flood, capture_output=True, check=True)
    assert (watcher.stdout, watcher.stderr) == (b"\nthe needle here", flood)


@pytest.mark.parametrize(
    ("profiles", "reason"),
    [
        ([], "no optimization profile"),
        ([{"input": models.BATCHES["x"]}], "names 'input', but the inputs are x"),
        ([{"x": Bounds((5, 16), (4, 16), (8, 16))}], "MIN<=OPT<=MAX"),
        ([{"x": Bounds((5,), (4, 16), (8, 16))}], "profile of 'x' is not valid"),
    ],
)
def test_a_bad_profile_gives_the_first_reason(build, profiles, reason, tmp_path):
    with pytest.raises(BuildError, match=reason):
        build(case=models.Case(models.dense(tmp_path / "model.onnx", "batch"), [], profiles))


def test_routes_share_no_timing_cache_unless_asked(build, tmp_path):
    build("-copy_ppg=off")
    assert plan_header(build("-copy_ppg=on").engine)["cached_timings"] == []
    for route in ("-copy_ppg=off", "-reshape_ppg=off"):
        assert build(route, timingCacheFile="new/timing.cache").notes == ()
    shared = build(timingCacheFile="new/timing.cache")
    assert plan_header(shared.engine)["cached_timings"] == ["-copy_ppg=off", "-reshape_ppg=off"]


@pytest.mark.parametrize("kind", ["junk", "foreign"])
def test_an_unusable_timing_cache_earns_a_note_and_is_left_alone(build, device, kind, tmp_path):
    cache = tmp_path / "timing.cache"
    if kind == "junk":
        cache.write_bytes(b"junk" * 100)
    else:
        build("-copy_ppg=off", timingCacheFile=cache)
        device.scenario.model = "Another GPU"
    before = cache.read_bytes()
    built = build(timingCacheFile=cache)
    assert len(built.notes) == 1 and "start with an empty one" in built.notes[0]
    assert plan_header(built.engine)["cached_timings"] == []
    assert cache.read_bytes() == before


def test_skipped_tactics_are_not_the_reason_for_a_failed_build():
    log = Log()
    for index in range(100):
        log.add(f"Error Code: 9: Skipping tactic {index} due to exception no memory", is_error=True)
    assert "tactic 99" in log.reason
    log.add("Error Code 4: the profile is not valid", is_error=True)
    assert log.reason == "Error Code 4: the profile is not valid"
    log.errors = ["Could not find any implementation for node dense."]
    assert log.reason.startswith("Could not find any") and log.reason.endswith("tactic 99 due to exception no memory")
