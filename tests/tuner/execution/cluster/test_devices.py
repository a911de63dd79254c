"""The workers that --devices starts."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from tests.standins.rig import ROOT, wait_until
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import drive, held, job, next_ended, run
from tuner.core.errors import TunerError
from tuner.execution.cluster.opening import ClusterRequest, open_cluster

pytest.importorskip("distributed", reason="the `cluster` extra is not installed")

from tests.tuner.execution.cluster.nodes import GUARD, listening, runs


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    environment = {
        "PYTHONPATH": os.pathsep.join([str(GUARD), str(ROOT)]),
        "STRAY_SOCKETS": str(tmp_path / "stray"),
        "TMPDIR": str(tmp_path),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    yield environment
    assert not (tmp_path / "stray").exists()


def test_each_device_gets_a_worker_and_a_dead_one_is_replaced(guarded, tmp_path, notes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "x,y,z")
    with closing(open_cluster(ClusterRequest((0, 2), None, 0, set(), False), tmp_path, notes)) as executor:
        for _ in range(2):
            executor.submit(job(jobs.hold, folder=str(tmp_path)))
        drive(executor, lambda: len(held(tmp_path)) == 2)
        workers = [psutil.Process(pid).parent().parent() for _, pid in held(tmp_path)]
        assert {worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers} == {"x", "z"}
        workers[0].kill()
        drive(executor, lambda: len(held(tmp_path)) == 3)
        workers += [psutil.Process(pid).parent().parent() for _, pid in held(tmp_path) if psutil.pid_exists(pid)]
        (tmp_path / "go").touch()
        assert [next_ended(executor)[1].state for _ in range(2)] == ["done", "done"]
    assert not any(map(runs, workers))


def test_an_accuracy_function_finds_its_neighbours_as_it_does_without_devices(cli, rig, guarded):
    (rig.folder / "checks").mkdir()
    (rig.folder / "checks" / "metric.py").write_text("def distance(outputs, references): return 0.0")
    (rig.folder / "checks" / "gate.py").write_text("from metric import distance")
    function = f"--accuracyFunction={rig.folder}/checks/gate.py:distance"
    ran = cli(*rig.sweep("--devices=0", "--maxTrials=2", function, "--accuracyThreshold=1"))
    assert ran.code == 0, ran.err
    assert [row["status"] for row in rig.rows("trial")] == ["ok", "ok"]


def test_a_device_that_is_not_visible_is_refused(tmp_path, notes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(TunerError, match="There is no device 2: CUDA_VISIBLE_DEVICES=4,5 lists 2"):
        open_cluster(ClusterRequest((0, 2), None, 0, set(), False), tmp_path, notes)


def test_a_worker_that_cannot_start_is_reported(tmp_path, notes, monkeypatch):
    (tmp_path / "dask.py").write_text("raise ImportError('half installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        closing(open_cluster(ClusterRequest((0,), None, 0, set(), False), tmp_path, notes)) as executor,
        pytest.raises(TunerError, match="The worker for device 0 does not start: ImportError: half installed"),
    ):
        run(executor, job(jobs.echo))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_all_is_on_loopback_and_nothing_outlives_the_tuner(rig, guarded, stop):
    rig.script({"build": "hang"})
    rig.environment |= guarded
    with rig.start(*rig.sweep("--devices=0")) as process:
        try:
            wait_until(lambda: rig.log("hanging"))
            family = psutil.Process(process.pid).children(recursive=True)
            assert listening([psutil.Process(process.pid), *family]) == ["127.0.0.1"] * 2
        finally:
            process.send_signal(stop)
        said = process.communicate()[1]
    wait_until(lambda: not any(map(runs, family)))
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert said.strip().endswith(f"--continue --tuningCacheFile {rig.cache} --devices=0"), said
