"""Whole sweeps on a cluster that the user has started."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tuner
from tests.standins.rig import QUICK, ROOT, on, wait_until
from tests.standins.scripted import REGISTRATION
from tests.tuner.data.recording.programs import TRANSCRIBE, run_program
from tuner.backends import BACKENDS

pytest.importorskip("distributed", reason="the `cluster` extra is not installed")

ADAPTIVE = """
import pathlib, sys, dask, distributed

class Count(distributed.SchedulerPlugin):
    most = 0
    def add_worker(self, scheduler, worker):
        Count.most = max(Count.most, len(scheduler.workers))
        if Count.most == 2:
            pathlib.Path(sys.argv[1]).touch()

dask.config.set({f"distributed.{node}.http.routes": [] for node in ("scheduler", "worker")})
loopback = dict(host="127.0.0.1", protocol="tcp://", dashboard_address="127.0.0.1:0")
loopback |= dict(worker_dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False})
with distributed.LocalCluster(n_workers=0, threads_per_worker=1, local_directory=".", **loopback) as cluster:
    cluster.scheduler.add_plugin(Count())
    cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=40, target_duration="1ms")
    print(cluster.scheduler_address, len(cluster.workers), flush=True)
    sys.stdin.read()
    print(Count.most)
"""

GATE = """
import os, pathlib, time
import numpy as np

def loss(outputs, references):
    folder = pathlib.Path({folder!r})
    if (folder / "armed").exists() and "WORKER" in os.environ:
        (folder / "armed").unlink()
        (folder / (os.environ["WORKER"] + ".caught")).touch()
        time.sleep(600)
    return float(np.abs(outputs["y"] - references["y"]).max())
"""


@contextmanager
def meanwhile(action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    yield
    thread.join()


def write_model(path):
    """With its weights in a file of their own."""
    random = np.random.default_rng(0)
    weights = [numpy_helper.from_array(random.normal(size=(32, 32)).astype("f4") / 6, name) for name in ("v", "w")]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 32]) for name in "xy")
    nodes = [
        helper.make_node("MatMul", ["x", "v"], ["h"], "first"),
        helper.make_node("Relu", ["h"], ["r"], "between"),
        helper.make_node("MatMul", ["r", "w"], ["y"], "second"),
    ]
    graph = helper.make_graph(nodes, "two layers", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)


def trials(cache):
    rows = [json.loads(line) for line in cache.read_text().splitlines(keepends=True) if line.endswith("\n")]
    return [row for row in rows if row["kind"] == "trial"]


def test_a_real_sweep_survives_a_killed_worker_and_matches_a_local_one(cli, cluster, tmp_path):
    from tests.tuner.execution.cluster.nodes import listening, psutil

    home = tmp_path / "home"
    (home / "samples").mkdir(parents=True)
    write_model(home / "model.onnx")
    sample = {"x": np.random.default_rng(1).normal(size=(4, 32)).astype("f4")}
    np.savez(home / "samples" / "0.npz", **sample)
    (home / "gate.py").write_text(GATE.format(folder=str(tmp_path)))
    words = ["run", f"--model={home}/model.onnx", f"--loadInputs={home}/samples", "--backend=onnxruntime", *QUICK]
    words += [f"--accuracyFunction={home}/gate.py:loss", "--accuracyThreshold=1e-4", "--accuracyConfidence=0"]
    words += ["--tuneBuildRoutes=-precision:matmul.*=[keep|int8] -ort:threads=1", "--tuningSearch=full"]
    here, there = tmp_path / "here.jsonl", tmp_path / "there.jsonl"
    ran = cli(*words, f"--tuningCacheFile={here}")
    assert ran.code == 0, ran.err

    def kill_one_in_mid_trial():
        wait_until(lambda: there.exists() and trials(there))
        (tmp_path / "armed").touch()
        wait_until(lambda: list(tmp_path.glob("*.caught")))
        name = next(tmp_path.glob("*.caught")).stem
        copies.extend(path.name for path in cluster.files(name))
        addresses.extend(listening(psutil.Process(process.pid) for process in cluster.processes.values()))
        cluster.kill(name)

    copies, addresses = [], []
    for name in "ab":
        cluster.add(name)
    with meanwhile(kill_one_in_mid_trial):
        engine = tmp_path / "best.onnx"
        ran = cli(*words, f"--tuningCacheFile={there}", f"--scheduler={cluster.address}", f"--saveEngine={engine}")
    assert ran.code == 0, ran.err
    assert "has gone. Whatever it was running will run again." in ran.err
    assert {"model.onnx", "weights.bin", "gate.py"} <= set(copies)
    assert set(addresses) == {"127.0.0.1"}

    local, spread = (
        sorted((row["build_route"], row["status"], row["accuracy"], row["engine_hash"]) for row in trials(cache))
        for cache in (here, there)
    )
    assert spread == local
    assert {status for _, status, _, _ in spread} == {"ok", "inaccurate"}
    v, w = (numpy_helper.to_array(tensor) for tensor in onnx.load(home / "model.onnx").graph.initializer)
    assert tuner.load_engine(engine)(sample)["y"] == pytest.approx(np.maximum(sample["x"] @ v, 0) @ w, abs=1e-4)


def test_a_recording_is_tuned_on_a_worker_that_has_only_copies_of_it(cli, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/recording-v1", tmp_path / "home"))
    cluster.add("a")
    words = ["run", "--recording=calls", "--backend=onnxruntime", "--tunePrecision", "--objective=size", *QUICK]
    words += ["--accuracyAlgorithm=kl", "--accuracyThreshold=0.2", "--maxTrials=2", "--saveEngine=tuned", "--json"]
    ran = cli(*words, f"--scheduler={cluster.address}")
    assert ran.code == 0, ran.err
    assert ran.json["verdict"] == "smaller"
    assert [len(json.loads(line)) for line in run_program(TRANSCRIBE, "tuned", 2).splitlines()] == [5, 5]


def test_a_lost_scheduler_leaves_a_cache_that_resumes_without_one(cli, rig, cluster, monkeypatch):
    monkeypatch.setitem(BACKENDS, "tensorrt", replace(REGISTRATION, on_cpu=False))
    rig.script(on("-a", build="hang"), on("-b", time=0.5))
    for name in "ab":
        cluster.add(name)

    def kill_the_scheduler():
        wait_until(lambda: rig.log("hanging") and len(trials(rig.cache)) == 3)
        cluster.kill("scheduler")

    with meanwhile(kill_the_scheduler):
        ran = cli(*rig.sweep("--backend=tensorrt", "--tuneBuildRoutes=-.*=*", f"--scheduler={cluster.address}"))
    assert ran.code == 2
    assert f"error: The Dask scheduler at {cluster.address} has been lost" in ran.err and "Traceback" not in ran.err
    assert sorted(row["status"] for row in rig.rows("trial")) == ["ok", "ok", "ok"]

    rig.script(on("-b", time=0.5))
    ran = cli("run", "--continue", f"--tuningCacheFile={rig.cache}", "--json")
    assert (ran.json["verdict"], ran.json["route"]) == ("faster", "-a=off -b=on -c=off")
    assert rig.builds[4:] == ["-a=on -b=off -c=off"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_lost_scheduler_is_reported_in_one_line(rig, cluster, stop):
    rig.script({"build": "hang"})
    cluster.add("a")
    with rig.start(*rig.sweep(f"--scheduler={cluster.address}")) as process:
        try:
            wait_until(lambda: rig.log("hanging"))
            os.kill(cluster.processes["scheduler"].pid, stop)
            said = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 2
    assert said.splitlines()[-1].startswith(f"error: The Dask scheduler at {cluster.address} has been lost"), said
    assert "Traceback" not in said and "distributed" not in said, said


def test_an_adaptive_cluster_without_workers_grows_and_finishes_a_sweep(rig, tmp_path):
    # Unheld, one worker may finish the sweep before the second has started.
    rig.script(on("-b", time=0.5, build="hold"))
    paths = os.pathsep.join([str(Path(__file__).parent / "guard"), str(ROOT)])
    environment = os.environ | rig.environment | {"PYTHONPATH": paths, "STRAY_SOCKETS": str(tmp_path / "stray")}
    command = [sys.executable, "-c", ADAPTIVE, rig.folder / "go"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment, cwd=tmp_path) as host:
        address, workers = host.stdout.readline().split()
        assert workers == "0"
        with rig.start(*rig.sweep(f"--scheduler={address}", "--tuneBuildRoutes=-.*=*", "--json")) as process:
            out, said = process.communicate()
        started = int(host.communicate()[0])
    assert process.returncode == 0, said
    assert (json.loads(out)["verdict"], json.loads(out)["route"]) == ("faster", "-a=off -b=on -c=off")
    assert started >= 2
    assert not (tmp_path / "stray").exists()


def test_a_killed_tuner_leaves_no_job_and_no_file_on_the_workers(rig, cluster):
    rig.script({"build": "hang"})
    cluster.add("a")
    with rig.start(*rig.sweep(f"--scheduler={cluster.address}")) as process:
        try:
            wait_until(lambda: rig.log("hanging"))
            assert cluster.files("a") and cluster.children("a")
        finally:
            process.kill()
    wait_until(lambda: not cluster.files("a") and not cluster.children("a"))
    assert cluster.processes["a"].is_alive()


def test_a_recordings_models_travel_to_the_workers(cluster, cli, tmp_path):
    cluster.add("a")
    recording = ROOT / "tests/fixtures/recording-v1/calls"
    flags = ["--setBuildRoute=-precision:.*=w8", "--accuracyAlgorithm=kl", "--accuracyThreshold=0.01", "--duration=0"]
    flags += ["--backend=onnxruntime", f"--scheduler={cluster.address}", f"--saveEngine={tmp_path / 'tuned'}"]
    ran = cli("run", f"--recording={recording}", *flags)
    assert ran.code == 0, ran.err
    assert sorted(path.name for path in tmp_path.glob("tuned/*.onnx")) == ["decoder.onnx", "encoder.onnx"]
