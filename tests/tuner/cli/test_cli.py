"""Dry runs, knob lists, refusals before any build, and what a terminal shows."""

import contextlib
import os
import pty
from pathlib import Path

import pytest

from routes import Knobs
from tests.standins.rig import QUICK, on

PUBLISHED = "--tuneBuildRoutes=-conv_lowering=[on|off] -kgen:tiling=[0|1|2]"


@pytest.fixture
def dry(cli, shared_data):
    return lambda *flags: cli("run", "--dryRun", "--knobFile", shared_data / "tensorrt-11.3-knobs.json", *flags)


def short(routes):
    return " ".join("/".join(token.split("=")[1] for token in route.split()) for route in routes)


def test_a_dry_run_gives_trtexecs_published_orders(dry):
    assert short(dry(PUBLISHED, "--json").json["routes"]) == "on/2 on/0 on/1 off/2"
    assert short(dry(PUBLISHED, "--json", "--tuningSearch=full").json["routes"]) == "on/0 on/1 on/2 off/0 off/1 off/2"
    assert dry(PUBLISHED).out.splitlines()[:2] == ["4 routes", "[0]:-conv_lowering=on -kgen:tiling=2"]


def test_a_dry_run_counts_exactly_and_lists_the_first_routes(dry):
    assert dry("--tuneBuildRoutes=-.*=*", "--json").json["count"] == 212
    full = dry("--tuneBuildRoutes=-.*=*", "--tuningSearch=full", "--json").json
    assert (full["count"], len(full["routes"])) == (2**192 * 3**5 * 4**3, 1000)
    assert len(dry("--tuneBuildRoutes=-.*=*", "--maxTrials=3").out.splitlines()) == 4


def test_a_dry_run_refuses_mixed_and_describes_adaptive(dry):
    mixed = dry(PUBLISHED, "--tuningSearch=mixed")
    assert (mixed.code, "at most 6 builds" in mixed.err) == (2, True)
    adaptive = dry("--json").json
    assert adaptive["search"] == "adaptive" and adaptive["budget"] < adaptive["count"]
    assert "-copy_ppg" in adaptive["knobs"] and "-kgen:lower_gelu" not in adaptive["knobs"]


def test_tensorrts_knobs_come_from_the_bundled_list_without_a_gpu(rig, cli):
    ran = cli("run", "--dryRun", PUBLISHED, "--json")
    assert (ran.json["count"], "bundled" in ran.err) == (4, True)
    assert list(Knobs.from_json(cli("knobs", "-kgen:tiling", "--json").out)) == ["-kgen:tiling"]
    assert cli("knobs", "-b").out == "-b=[off|on]  (default off)\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=missing.onnx"], "missing.onnx"),
        (["--model=empty.onnx"], "empty"),
        (["--model=best.onnx", "--saveEngine=other.onnx"], "best.onnx"),
        (["--tuneBuildRoutes=-aa=[on|off]"], "Did you mean -a"),
        (["--tuneBuildRoutes=-a=[on|maybe]"], "It takes [off|on]"),
        (["--tuneBuildRoutes=# nothing"], "names no knob"),
        (["--setBuildRoute=-a=*"], "one value"),
        (["--shapes=x:1x5"], "x"),
        (["--shapes=input:1x4"], "'x'"),
        (["--loadInputs=x:missing.bin"], "missing.bin"),
        (["--saveEngine=model.onnx"], "also an input"),
        (["--saveEngine=e.onnx", "--saveModel=e.onnx"], "also --saveEngine"),
        (["--saveEngine=model.onnx/e"], "Cannot write --saveEngine"),
        (["--saveEngine=."], "not a regular file"),
        (["--tuningCacheFile=best.onnx", "--overwrite"], "not a tuning cache"),
        (["--tuningCacheFile=model.onnx/c"], "Cannot write"),
        (["--saveEngine=best.plan"], "needs TensorRT"),
        (["--tuneBuildRoutes=-kgen:tiling=*"], "needs TensorRT"),
        (["--noTF32", "--backend=onnxruntime"], "--noTF32 needs TensorRT"),
        (["--tuneBuildRoutes=-k.+=*", "--tuningSearch=full", "--knobFile=k"], "--knobFile needs TensorRT"),
        (["--tuneBuildRoutes=-.*=*", "--tuningSearch=full"], "--maxTrials"),
        (["--workload=knapsak"], "knapsack"),
    ],
)
def test_bad_input_is_refused_before_any_build_and_harms_no_file(rig, cli, flags, message):
    rig.script(knobs={name: ["off", "on"] for name in ["-a", *(f"-z{n}" for n in range(20))]})
    Path("empty.onnx").touch()
    Path("best.onnx").write_text("shipped")
    before = {path: path.read_bytes() for path in rig.folder.iterdir()}
    names_source = any(flag.startswith(("--model", "--workload")) for flag in flags)
    ran = cli("run", *flags, *([] if names_source else ["--model=model.onnx"]))
    assert (ran.code, ran.out) == (2, "")
    assert message in ran.err.split("error: ")[1]
    assert {path: path.read_bytes() for path in rig.folder.iterdir()} == before


def test_a_disk_with_no_room_is_refused_before_any_build(rig, cli, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10}))
    ran = cli(*rig.sweep())
    assert (ran.code, "Free some space" in ran.err, rig.builds) == (2, True, [])


def test_a_terminal_gets_a_live_table_in_which_markup_and_escapes_stay_text(rig):
    rig.script(on("-a", time=0.5), knobs={"-a": ["off", "on"]})
    rig.environment |= {"TERM": "xterm", "COLUMNS": "120"}
    hostile = rig.folder / "[red]\x1b]0;x\x07.jsonl"
    screen, terminal = pty.openpty()
    tuner = rig.start("run", "--model=model.onnx", *QUICK, f"--tuningCacheFile={hostile}", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 1 << 16):
            shown += chunk
    os.close(screen)
    out, _ = tuner.communicate()
    assert b"Speed-up" in shown and b"2.000x" in shown and b"2/2" in shown
    assert out.startswith("Faster") and "[red]\\x1b]0;x\\x07" in out


def test_part_of_a_name_finds_tensorrts_knobs_and_a_miss_names_the_flag_that_lists_more(rig, cli):
    assert "-kgen:tiling=" in cli("knobs", "tiling").out
    missed = cli("knobs", "^precision:")
    assert (missed.code, "--model" in missed.err) == (2, True)


def test_the_help_opens_with_a_dozen_flags_and_lists_each_again_in_its_section(cli):
    _, rest = cli("run", "--help").out.split("What most sweeps need:\n")
    first, later = rest.split("\n\n", 1)
    flags = [line.split()[0] for line in first.splitlines() if line.startswith("  --")]
    assert len(flags) == 12 and flags[0] == "--model"
    assert [flag for flag in flags if f"\n  {flag}" not in later] == []
