"""No command replaces an input, a file of another kind, or another sweep's work."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.standins.rig import QUICK, on, write_doubler
from tests.test_manual import furnish
from tuner.core.errors import TunerError
from tuner.core.flag_kinds import File, Files
from tuner.core.write_gate import FileKind, WriteGate
from tuner.settings.table import FLAGS

TWO = "--tuneBuildRoutes=-a=*"
WRITERS = [flag.name for flag in FLAGS.values() if flag.writes]
# The flags that choose their own files' names, each with one such name.
NAMED_BY_THE_TUNER = {"saveAllEngines": "best.iter1", "dumpRawBindingsToFile": "y.output.1x4.float32.raw"}
INPUTS = {
    "model": "model.onnx",
    "weights": "model.data",
    "sample in a folder": "samples/0.npz",
    "reference": "y.bin",
    "labels": "labels.txt",
    "accuracy function": "loss.py",
    "workload data": "items.txt",
    "config": "tune.yaml",
    "expression": "routes.txt",
    "warm start": "earlier.jsonl",
    "knob list": "knobs.json",
    "plugin": "plugin.so",
    "custom operators": "ops.so",
}
# These cannot go together.
NOT_IN_THE_FILE = {
    "labels": ["--loadLabels=labels.txt"],
    "accuracy function": ["--accuracyFunction=loss.py:f"],
    "workload data": ["--workload=knapsack", "--data=items.txt"],
}
SETTINGS = """\
model: model.onnx
backend: tensorrt
loadInputs: [samples]
loadRefOutputs: [y.bin]
accuracyThreshold: 0.5
tuneBuildRouteFile: routes.txt
warmStart: earlier.jsonl
knobFile: knobs.json
staticPlugins: [plugin.so]
customOps: [ops.so]
"""


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edit_settings(rig, **changes):
    rows = rig.rows()
    rows[0]["settings"].update(changes)
    rig.cache.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_with_weights(path, scale=1.0):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    weight = numpy_helper.from_array(np.eye(4, dtype=np.float32) * np.float32(2 * scale), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path.absolute(), save_as_external_data=True, location=f"{path.stem}.data", size_threshold=0)


@pytest.fixture
def every_input(rig, monkeypatch):
    from tests.standins.scripted import REGISTRATION
    from tuner.backends import BACKENDS

    monkeypatch.setitem(BACKENDS, "tensorrt", REGISTRATION)  # which takes every flag
    Path("samples").mkdir()
    for name in INPUTS.values():
        Path(name).write_text("-a=*")
    write_with_weights(rig.model)
    np.savez("samples/0.npz", x=np.ones((1, 4), np.float32))
    Path("tune.yaml").write_text(SETTINGS)


def aim(flag, target, link):
    """The words that make this flag write to the target, by its name or through a link."""
    name = NAMED_BY_THE_TUNER.get(flag, "link")
    if link:
        link(Path(target).absolute(), name)
    if flag in NAMED_BY_THE_TUNER:
        return [f"--{flag}", "--saveEngine=best"]
    return [f"--{flag}={name if link else target}"]


def test_every_flag_that_sounds_like_an_output_is_marked_as_one():
    for flag in FLAGS.values():
        is_named_so = isinstance(flag.kind, File | Files) and flag.name.startswith(("save", "export", "dump"))
        if is_named_so or flag.help.startswith(("Write", "Also write")):
            assert flag.writes, flag.name


@pytest.mark.parametrize("flag", WRITERS)
def test_no_flag_that_writes_replaces_any_input(rig, cli, every_input, flag):
    links = [os.symlink, os.link] if flag in NAMED_BY_THE_TUNER else [None, os.symlink, os.link]
    before = contents()
    for number, (role, target) in enumerate(INPUTS.items()):
        # Each way of naming a file is tried on the first inputs, and then they take turns.
        for link in links if number < 2 else [links[number % len(links)]]:
            ran = cli("run", "--config=tune.yaml", *NOT_IN_THE_FILE.get(role, []), *aim(flag, target, link))
            Path(NAMED_BY_THE_TUNER.get(flag, "link")).unlink(missing_ok=True)
            reason = "not a tuning cache" if flag == "tuningCacheFile" else "is also"
            assert (ran.code, reason in ran.err) == (2, True), (role, ran.err)
            assert contents() == before, role


@pytest.mark.parametrize("flag", [flag for flag in WRITERS if flag != "timingCacheFile"])
def test_no_flag_that_writes_replaces_somebodys_other_model(rig, cli, flag):
    """A timing cache is read first, and its own tests show that one which TensorRT cannot use is spared."""
    other = NAMED_BY_THE_TUNER.get(flag, "other.onnx")
    write_doubler(other, doc="another")
    before = contents()
    ran = cli("run", "--model=model.onnx", TWO, *aim(flag, other, None))
    assert (ran.code, contents()) == (2, before)
    assert f"{other} would replace a file that is not" in ran.err or "not a tuning cache" in ran.err


def test_an_engine_that_is_read_is_not_replaced_by_an_engine(rig, cli):
    cli(*rig.sweep(TWO, "--saveEngine=best.onnx", "--saveRoute=route.yaml"))
    assert "is also an input" in cli("check", "route.yaml", "--against=best.onnx", "--saveEngine=best.onnx").err
    loaded = cli("run", "--backend=onnxruntime", "--loadEngine=best.onnx", "--saveEngine=best.onnx")
    assert "is also an input" in loaded.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--saveEngine=e", "--saveAllEngines", "--saveModel=e.iter1"], "is also --saveModel"),
        (["--saveEngine=out", "--saveRoute=out/route.yaml"], "names the other's folder"),
        (["--loadInputs=samples", "--exportTimes=samples/times.npz"], "would be read as one"),
        (["--loadInputs=model.tuning.jsonl.engines/0.npz"], "Copy it elsewhere"),
    ],
)
def test_outputs_keep_out_of_each_others_and_the_inputs_way(rig, cli, flags, message):
    for folder in (Path("samples"), rig.engines):
        folder.mkdir()
        np.savez(folder / "0.npz", x=np.ones((1, 4), np.float32))
    ran = cli(*rig.sweep(TWO, *flags))
    assert (ran.code, message in ran.err, rig.builds) == (2, True, [])


def test_raw_bindings_never_replace_the_references_that_judge_them(cli, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    run = ["run", "--model=model.onnx", "--dumpRawBindingsToFile", *QUICK]
    assert cli(*run, "--setBuildRoute=").code == 0
    before = contents()
    files = ["--loadInputs=x:x.input.1x64.float32.raw", "--loadRefOutputs=y:y.output.1x64.float32.raw"]
    ran = cli(*run, *files, "--setBuildRoute=-precision:.*=w4", "--accuracyThreshold=inf")
    assert (ran.code, "is also an input" in ran.err, contents()) == (2, True, before)


def test_the_same_command_replaces_its_own_outputs_even_with_no_cache(cli, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    outputs = ["--saveEngine=best.onnx", "--saveModel=mixed.onnx", "--saveRoute=route.yaml", "--dumpRawBindingsToFile"]
    outputs += [f"--{flag}={flag}" for flag in WRITERS if flag.startswith("export")]
    saved = set()
    for route in ("", "-precision:.*=int8", "-precision:.*=w4"):
        flags = [f"--setBuildRoute={route}", "--loadInputs=samples", "--accuracyThreshold=inf"]
        ran = cli("run", "--model=model.onnx", *flags, *outputs, *QUICK)
        assert ran.code == 0, ran.err
        saved.add(Path("mixed.onnx").read_bytes())
        onnx.checker.check_model("mixed.onnx")
    assert len(saved) == 3
    for swapped in ("--saveEngine=mixed.onnx", "--saveModel=best.onnx"):
        assert "would replace a file that is not" in cli("run", "--model=model.onnx", swapped).err


def test_a_saved_copy_and_its_weights_follow_a_model_that_is_trained_again(rig, cli):
    for scale in (1.0, 1.000001):
        write_with_weights(rig.model, scale)
        ran = cli(*rig.sweep(TWO, "--saveModel=out/model.onnx"))
        assert ran.code == 0, ran.err
        assert Path("out/model.data").read_bytes() == Path("model.data").read_bytes()
    Path("out/model.data").write_text("mine")
    builds = rig.builds
    ran = cli(*rig.sweep(TWO, "--saveModel=out/model.onnx"))
    assert (ran.code, rig.builds, Path("out/model.data").read_text()) == (2, builds, "mine")


@pytest.mark.parametrize("first_budget", [1, 2], ids=["both delivered the same bytes", "they differ"])
def test_a_cache_that_was_set_aside_never_replaces_the_newer_sweeps_engine(rig, cli, first_budget):
    rig.script(on("-a", time=0.5, error=0.01))
    sweep = rig.sweep(TWO, "--saveEngine=best.onnx", "--accuracyAlgorithm=lInf")
    assert cli(*sweep, "--accuracyThreshold=1", f"--maxTrials={first_budget}").code == 0
    assert cli(*sweep, "--accuracyThreshold=1e-6", "--json").json["verdict"] == "keep-default"
    newer = Path("best.onnx").read_text()
    resume = ["run", "--continue", "--tuningCacheFile=model.tuning.1.jsonl", "--maxTrials=2"]
    ran = cli(*resume)
    assert (ran.code, "Give --saveEngine yourself" in ran.err) == (2, True)
    assert cli(*resume, "--saveEngine=older.onnx", "--json").json["verdict"] == "faster"
    assert (cli(*resume).code, Path("best.onnx").read_text()) == (0, newer)


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("flag", ["saveEngine", "saveModel", "saveRoute"])
def test_a_stored_path_replaces_only_what_that_sweep_wrote(rig, cli, flag, has_record):
    rig.script(on("-a", time=0.5), on("-b", time=0.7))
    assert cli(*rig.sweep(TWO, f"--{flag}=out", "--maxTrials=1")).code == 0
    if not has_record:
        rig.cache.write_text("".join(json.dumps(row) + "\n" for row in rig.rows() if row["kind"] != "delivered"))
    unfinished = rig.cache.read_text()
    resume = ["run", "--continue", f"--tuningCacheFile={rig.cache}", "--maxTrials=2"]
    assert cli(*resume, "--json").json["verdict"] == "faster"

    write_doubler("other.onnx", doc="another")
    assert cli("run", "--model=other.onnx", "--setBuildRoute=-b=on", f"--{flag}=theirs", *QUICK).code == 0
    shutil.copyfile("theirs", "out")
    rig.cache.write_text(unfinished)
    before = contents()
    ran = cli(*resume)
    assert (ran.code, f"Give --{flag} yourself" in ran.err, contents()) == (2, True, before)


def interrupt(cli, rig, monkeypatch, *flags):
    def stop(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tuner.sweep.delivery.Delivery.save_engine", stop)
        ran = cli(*rig.sweep(TWO, *flags))
    assert ran.code == 130
    return shlex.split(ran.err.split("To resume: tuner ")[1])


def test_an_interrupted_sweep_may_still_replace_what_it_was_told_to(rig, cli, monkeypatch):
    flags = ["--saveEngine=best.onnx", "--saveRoute=route.yaml", "--saveAllEngines"]
    assert cli(*rig.sweep(TWO, *flags)).code == 0
    rig.script(on("-a", time=0.5))
    interrupt(cli, rig, monkeypatch, *flags)
    assert cli("run", "--continue", f"--tuningCacheFile={rig.cache}").code == 0
    assert '"-a": "on"' in Path("best.onnx").read_text()


def test_a_path_outside_the_caches_folder_is_created_by_the_printed_command(rig, cli, monkeypatch, tmp_path):
    command = interrupt(cli, rig, monkeypatch, f"--saveEngine={tmp_path}/ship/best.onnx")
    assert (cli(*command).code, (tmp_path / "ship/best.onnx").exists()) == (0, True)
    assert cli("run", "--continue").code == 0


@pytest.mark.parametrize("flag", ["saveEngine", "saveModel", "saveRoute"])
@pytest.mark.parametrize("path", ["../outside/new/file", "link/file"])
def test_an_edited_cache_creates_nothing_outside_its_folder(rig, cli, tmp_path, flag, path):
    (tmp_path / "outside").mkdir()
    Path("link").symlink_to(tmp_path / "outside")
    cli(*rig.sweep(TWO))
    edit_settings(rig, **{flag: path})
    ran = cli("run", "--continue")
    assert (ran.code, "outside the cache's folder" in ran.err) == (2, True)
    assert list((tmp_path / "outside").iterdir()) == []


def test_a_file_that_appears_while_the_work_runs_is_spared(tmp_path):
    engine = FileKind("an engine", lambda path: path.read_text() == "engine")
    (tmp_path / "best").write_text("engine")
    destination = WriteGate().claim("--saveEngine", tmp_path / "best", engine)
    assert destination.approved() == tmp_path / "best"
    (tmp_path / "best").write_text("somebody's model")
    with pytest.raises(TunerError, match="not an engine"):
        destination.approved()


def test_the_other_commands_go_through_the_same_gate(rig, cli):
    cli(*rig.sweep(TWO, "--saveRoute=route.yaml"))
    for name in ("other.onnx", "other.html", "other.md"):
        write_doubler(name, doc="another")
    np.savez("costs.npz", M=np.eye(2), a=[0.5, 0.5], b=[0.5, 0.5], eta=1.0)
    shutil.copyfile("costs.npz", "other.npz")
    Path("export").mkdir()
    Path("export/tuner.yaml").write_text("mine: 1")
    before = contents()
    for command in (
        ["check", "route.yaml", "--saveEngine=other.onnx"],
        ["check", "route.yaml", "--markdown=other.md"],
        ["report", rig.cache, "--html=other.html"],
        ["workload", "solve", "transport", "costs.npz", "--out=other.npz"],
        ["workload", "export", "knapsack", "--size=small", "--out=export", "--overwrite"],
    ):
        ran = cli(*command)
        assert (ran.code, "would replace a file that is not" in ran.err, contents()) == (2, True, before), command
