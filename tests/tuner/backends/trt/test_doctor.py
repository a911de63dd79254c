"""`tuner doctor` passes on the stand-in, and names each assumption that is broken in turn."""

import json

import pytest
from click.testing import CliRunner

from tuner.backends.doctor import ASSUMPTIONS, try_assumption
from tuner.cli.doctor import command

LEVEL = "-builder:optimization_level=3"


@pytest.fixture
def doctor(warm_workers):
    def doctor(*flags):
        result = CliRunner().invoke(command, flags, standalone_mode=False, catch_exceptions=False)
        return result.return_value, result.stdout

    return doctor


def test_every_assumption_holds(machine, doctor, tmp_path):
    is_simulated = machine()
    code, report = doctor()
    assert code == 0 and all(f"{name}: {text}" in report for name, text in ASSUMPTIONS.items()), report
    assert report.startswith("Python 3.") and "polygraphy" in report and "/tmp" not in report
    assert not is_simulated or report.endswith(f"\n{len(ASSUMPTIONS)} ok.\n")


@pytest.mark.parametrize(
    ("scenario", "name", "status", "words"),
    [
        ({"builder_starts": False}, "set-up", "failed", "cannot start"),
        ({"effects": {LEVEL: {"error": 0.5}}}, "outputs", "failed", "largest error is 0.5"),
        ({"effects": {LEVEL: {"nan": True}}}, "outputs", "failed", "largest error is nan"),
        ({"obeys_route": False}, "route", "failed", "routes may have no effect"),
        ({"routes": "empty"}, "route", "skipped", "no build routes"),
        ({"inspector": "opaque"}, "route", "warning", "was not seen"),
        ({"echoes_route": False}, "route", "warning", "did not log"),
        ({"complains_of_values": False}, "bad value", "failed", "=maybe builds with no complaint"),
        ({"cache_hides": "tactics"}, "cache key", "warning", "cache hides what"),
        ({"graphs": "fail"}, "graph capture", "warning", "Capture fails"),
        ({"graphs": "are empty"}, "graph capture", "failed", "--noCudaGraph"),
        ({"events_work": False}, "event timing", "failed", "do not span the work"),
        ({"reports_aliases": False}, "aliasing", "failed", "address of its aliased input"),
        ({"effects": {LEVEL: {"unwritten": True}}}, "aliasing", "failed", "comes out wrong"),
        ({"inspector": "opaque"}, "inspector", "warning", "No timed layer names a node"),
        ({"nvml": False}, "clocks", "warning", "Install nvidia-ml-py"),
        ({"other_processes": 2}, "clocks", "warning", "Other processes on the GPU: 2"),
        ({"throttle_bits": 4}, "clocks", "warning", "by power cap"),
    ],
)
def test_each_broken_assumption_is_named(backend, device, scenario, name, status, words, tmp_path):
    device.reset(**scenario)
    finding = try_assumption(name, backend(), tmp_path)
    assert finding.status == status and words in finding.detail, finding


@pytest.mark.parametrize(("obeys_route", "status"), [(False, "failed"), (True, "ok")])
def test_builds_that_differ_by_luck_do_not_decide_whether_routes_work(backend, device, obeys_route, status, tmp_path):
    for seed in range(5):
        device.reset(obeys_route=obeys_route, luck=0.8, seed=seed)
        assert try_assumption("route", backend(), tmp_path).status == status


def test_a_crash_fails_the_assumptions_that_meet_it_and_no_others(simulate, doctor):
    crash = {"crash": "Assertion tiles > 0 failed"}
    simulate(effects={"-kgen:fuse_reduction=off": crash, "-tactic:splitk=off": crash})
    code, report = doctor("--json")
    found = json.loads(report)["assumptions"]
    assert (code, [name for name in ASSUMPTIONS if found[name]["status"] != "ok"]) == (1, ["route", "cache key"])
    assert "Assertion tiles > 0 failed" in found["route"]["detail"]


def test_with_no_gpu_nothing_else_is_tried(simulate, doctor):
    simulate(driver=0)
    code, report = doctor()
    assert code == 1 and "No NVIDIA driver was found" in report and report.endswith("\n1 failed.\n")


def test_rtx_skips_what_it_does_not_have(backend, tmp_path):
    findings = {name: try_assumption(name, backend("tensorrt-rtx"), tmp_path).status for name in ASSUMPTIONS}
    assert [name for name, status in findings.items() if status != "ok"] == ["route", "bad value", "cache key"]
