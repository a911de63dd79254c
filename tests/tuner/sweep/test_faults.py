"""Routes that kill their workers, sick machines, signals and full disks."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper

from tests.standins.rig import on, wait_until
from tuner.core import files
from tuner.core.errors import BuildError
from tuner.execution import worker
from tuner.measure.timing.cpu_load import busy_share, cpu_use
from tuner.sweep import trials

ALL = "--tuneBuildRoutes=-.*=*"
TEN_KNOBS = {f"-k{n}": ["off", "on"] for n in range(10)}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("when", "mishap", "status", "reason"),
    [
        ("build", "segfault", "crashed", "SIGSEGV) while building"),
        ("run", "segfault", "crashed", "SIGSEGV) while checking"),
        ("build", "abort", "crashed", "assertion failed in kernel 7"),
        ("build", "killed", "crashed", "out of memory"),
        ("build", "out-of-memory", "crashed", "out of memory"),
        ("build", "exit", "crashed", "exited with code 0"),
        ("run", "engine-error", "crashed", "illegal address"),
        ("build", "refuse", "build-failed", "no tactic fits"),
    ],
)
def test_a_fatal_route_is_recorded_with_its_reason_and_the_sweep_goes_on(rig, cli, when, mishap, status, reason):
    rig.script(on("-c", **{when: mishap}), on("-a", time=0.5))
    assert cli(*rig.sweep(ALL, "--json")).json["changes"] == {"-a": "on"}
    row = rig.rows("trial")[1]
    assert (row["status"], row["crash"], row["gpu_time"]) == (status, True, None)
    assert reason in row["error_message"]


@pytest.mark.parametrize("mishap", ["hang", "flood"])
def test_an_endless_build_is_stopped_with_all_it_started(rig, cli, monkeypatch, mishap):
    monkeypatch.setattr("tuner.measure.service.MIN_TIME_LIMIT", 1.0)
    monkeypatch.setattr("tuner.measure.service.TIME_LIMIT_FACTOR", 3)
    rig.script(on("-a", build=mishap))
    assert cli(*rig.sweep(ALL, "--json")).json["trials"]["timed-out"] == 1
    assert rig.cache.stat().st_size < 20_000
    pids = [int(pid) for pid in rig.log("hanging")[0].split()]
    wait_until(lambda: all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in pids))


@pytest.mark.parametrize(
    ("number", "mishap"), [(signal.SIGINT, "hang"), (signal.SIGTERM, "flood"), (signal.SIGKILL, "hang")]
)
def test_a_signal_leaves_no_worker_and_a_sweep_that_resumes(rig, cli, number, mishap):
    rig.script(on("-c", time=0.5), on("-b", build=mishap))
    tuner = rig.start(*rig.sweep(ALL))
    wait_until(lambda: rig.log("hanging"))
    family = psutil.Process(tuner.pid).children(recursive=True)
    refused = cli(*rig.sweep(ALL, "--continue"))
    assert (refused.code, "Another tuner" in refused.err) == (2, True)
    # Schedulers signal every process of a job, not only the first.
    for process in [tuner, *family] if number == signal.SIGTERM else [tuner]:
        with contextlib.suppress(psutil.NoSuchProcess):  # the tuner may have ended it already
            process.send_signal(number)
    _, said = tuner.communicate(timeout=30)
    assert len(family) >= 2
    wait_until(lambda: all(map(is_gone, family)))
    if number != signal.SIGKILL:
        assert tuner.returncode == 130
        assert f"tuner run --continue --tuningCacheFile {rig.cache}" in said
        assert '"-c": "on"' in Path(said.split("not yet confirmed: ")[1].splitlines()[0]).read_text()
    rig.script(on("-c", time=0.5))
    summary = cli("run", "--continue", "--json").json
    assert (summary["changes"], summary["trials"]["ok"]) == ({"-c": "on"}, 4)


def test_a_sick_machine_stops_the_sweep_and_its_victims_run_again(rig, cli):
    rig.script(on("-k5", time=0.5), knobs=TEN_KNOBS)
    cli(*rig.sweep(ALL, "--maxTrials=3"))
    rig.script({"build": "segfault"}, knobs=TEN_KNOBS)
    stopped = cli("run", "--continue", "--maxTrials=100")
    assert (stopped.code, "the machine, not the routes" in stopped.err) == (2, True)
    rig.script(on("-k5", time=0.5), knobs=TEN_KNOBS)
    summary = cli("run", "--continue", "--json").json
    assert (summary["changes"], summary["trials"]["ok"], summary["trials"]["crashed"]) == ({"-k5": "on"}, 11, 0)


def test_a_run_of_bad_routes_on_a_healthy_machine_is_blamed_on_them_until_a_retry(rig, cli):
    rig.script(*(on(f"-k{n}", build="refuse") for n in range(5, 10)), knobs=TEN_KNOBS)
    assert cli(*rig.sweep(ALL, "--json")).json["trials"]["build-failed"] == 5
    assert [row["passed"] for row in rig.rows("health-check")] == [True]
    rig.script(on("-k7", time=0.5), knobs=TEN_KNOBS)
    assert cli("run", "--continue", "--json").json["verdict"] == "keep-default"
    builds = len(rig.builds)
    summary = cli("run", "--continue", "--retryFailed", "--json").json
    assert (summary["changes"], summary["trials"]["ok"], len(rig.builds)) == ({"-k7": "on"}, 11, builds + 5)


@pytest.mark.parametrize("second_look", [{"run": "segfault"}, {"error": 1}])
def test_a_finalist_that_fails_on_a_second_look_is_not_delivered(rig, cli, second_look):
    rig.script(on("-a", time=0.5), on("-b", time=0.8))
    cli(*rig.sweep(ALL))
    rig.cache.write_text("".join(rig.cache.read_text().splitlines(keepends=True)[:-1]))
    rig.script(on("-a", time=0.5, **second_look), on("-b", time=0.8))
    assert cli("run", "--continue", "--json").json["changes"] == {"-b": "on"}


def test_a_disk_that_fills_during_a_build_is_not_blamed_on_the_route(rig, cli):
    rig.script(on("-b", build="disk-full"))
    ran = cli(*rig.sweep(ALL))
    assert (ran.code, "No space left" in ran.err) == (2, True)
    assert [row["status"] for row in rig.rows("trial")] == ["ok", "ok"]


def test_a_row_that_does_not_fit_leaves_the_cache_whole(rig, cli):
    cli(*rig.sweep(ALL, "--maxTrials=2"))
    limit = rig.cache.stat().st_size + 1500
    tuner = rig.start(
        *rig.sweep("--continue", "--maxTrials=9"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    _, said = tuner.communicate()
    assert (tuner.returncode, "Cannot write" in said, "Traceback" in said) == (2, True, False)
    assert rig.rows() and rig.cache.read_text().endswith("\n")
    assert cli("run", "--continue", "--json").json["trials"]["ok"] == 4


def test_a_failed_delivery_is_an_error_and_spares_the_old_engine(rig, cli, monkeypatch):
    def copy_half(source, target):
        Path(target).write_text("hal")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shipped = '[{"-a": "shipped"}, 0]'
    Path("best.onnx").write_text(shipped)
    with monkeypatch.context() as patch:
        patch.setattr(files.shutil, "copyfile", copy_half)
        ran = cli(*rig.sweep(ALL, "--saveEngine=best.onnx"))
    assert (ran.code, Path("best.onnx").read_text(), list(rig.folder.glob(".*"))) == (2, shipped, [])
    assert cli("run", "--continue").code == 0
    assert (Path("best.onnx").read_text() != shipped, len(rig.builds)) == (True, 4)


def test_a_model_that_changes_during_the_sweep_stops_it(rig, cli, monkeypatch):
    record = trials.Trials.record

    def record_then_edit(self, route, outcome):
        entry = record(self, route, outcome)
        rig.model.write_bytes(rig.model.read_bytes().replace(b"doubler", b"doubled"))
        return entry

    monkeypatch.setattr(trials.Trials, "record", record_then_edit)
    ran = cli(*rig.sweep(ALL))
    assert (ran.code, "has changed during the sweep" in ran.err, len(rig.rows("trial"))) == (2, True, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what other programs take")
def test_programs_that_compete_for_the_cpu_are_noticed():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        before = cpu_use()
        time.sleep(0.6)
        assert busy_share([cpu_use().since(before)]) is not None
    finally:
        hog.kill()
        hog.wait()
        os.sched_setaffinity(0, allowed)


def test_fewer_threads_that_win_under_load_are_claimed_only_if_asked_for(rig, cli, monkeypatch):
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: 0.5)
    rig.script({"when": {"-ort:threads": "1"}, "time": 0.5}, knobs={"-ort:threads": ["auto", "1"]})
    unasked = cli(*rig.sweep("--json")).json
    assert (unasked["verdict"], unasked["changes"], unasked["speedup"]) == ("unconfirmed", {}, None)
    asked = cli(*rig.sweep("--tuneBuildRoutes=-ort:threads=*", "--json")).json
    assert (asked["verdict"], "only under load" in asked["notes"][-1]) == ("faster", True)


def test_a_disk_that_fills_is_noticed_where_the_library_gives_no_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    error = BuildError("Protobuf serialization failed")
    assert not worker.is_disk_full(error)
    monkeypatch.setattr(worker.shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    assert worker.is_disk_full(error)


def test_an_engine_that_onnx_runtime_cannot_write_is_not_blamed_on_its_route(tmp_path):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 256]) for name in "xy")
    weight = numpy_helper.from_array(np.eye(256, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "wide", [x], [y], [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), tmp_path / "m.onnx")
    ran = subprocess.run(
        [sys.executable, "-m", "tuner", "run", "--model=m.onnx", "--backend=onnxruntime", "--maxTrials=1"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert (ran.returncode, "Free some space" in ran.stderr) == (2, True)
    assert '"trial"' not in (tmp_path / "m.tuning.jsonl").read_text()


def test_time_for_which_the_whole_job_was_suspended_does_not_count_against_a_route(rig):
    rig.script(build_seconds=0.3)
    with rig.start(*rig.sweep("--setBuildRoute=-a=on", "--trialTimeOut=4")) as tuner:
        wait_until(lambda: rig.builds)
        family = psutil.Process(tuner.pid).children(recursive=True)
        for process in family:
            process.suspend()
        time.sleep(4.1)
        for process in family:
            process.resume()
        tuner.communicate()
    assert [row["status"] for row in rig.rows("trial")] == ["ok"]


def test_a_program_with_over_a_thousand_open_files_can_tune(rig):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2048:
        pytest.skip("this machine allows too few open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(2048, limits[0]), limits[1]))
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        with rig.start(*rig.sweep(ALL), pass_fds=held) as tuner:
            said = tuner.communicate()[1]
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert tuner.returncode == 0, said


def test_a_route_is_never_its_own_reference_because_the_default_failed(rig, cli):
    model = onnx.load(rig.model)
    model.graph.node[0].op_type, model.graph.node[0].domain = "Plugin", "mine"
    model.opset_import.add(domain="mine", version=1)
    onnx.save(model, rig.model)
    wrong = on("-c", time=0.5, error=100)
    rig.script({"when": {"-a": "off", "-b": "off", "-c": "off"}, "build": "segfault"}, wrong)
    ran = cli(*rig.sweep(ALL, "--saveEngine=best.onnx"))
    assert (ran.code, "--loadRefOutputs and --overwrite" in ran.err, Path("best.onnx").exists()) == (2, True, False)
    rig.script(wrong, on("-a", time=0.8))
    assert cli("run", "--continue", "--retryFailed", "--json").json["changes"] == {"-a": "on"}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--saveRoute=sweep.yaml", "also the --config"),
        ("--saveRoute=routes.txt", "also the --tuneBuildRouteFile"),
        ("--saveEngine=model.tuning.jsonl.engines/work/best.onnx", "the cache's own folder"),
        ("--saveEngine=loop", "not a regular file"),
    ],
)
def test_an_output_that_would_destroy_a_file_or_be_lost_is_refused_before_any_build(rig, cli, flag, cause):
    Path("sweep.yaml").write_text("tuneBuildRouteFile: routes.txt")
    Path("routes.txt").write_text("-a=*")
    Path("loop").symlink_to("loop")
    ran = cli(*rig.sweep("--config=sweep.yaml", flag))
    assert (ran.code, cause in ran.err, rig.builds) == (2, True, [])
