"""The workers that --devices starts."""

import asyncio
import os
import signal
import ssl
from contextlib import closing

import psutil
import pytest

from tests.standins.rig import ROOT, wait_until
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import drive, held, job, next_ended, run
from tuner.core.errors import TunerError
from tuner.execution.cluster.entry import open_cluster
from tuner.execution.cluster.request import ClusterRequest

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
    with closing(open_cluster(ClusterRequest((0, 2), None, set(), False), tmp_path, notes)) as executor:
        for _ in range(2):
            executor.submit(job(jobs.hold, folder=str(tmp_path)))
        drive(executor, lambda: len(held(tmp_path)) == 2)
        workers = [psutil.Process(pid).parent().parent() for _, pid in held(tmp_path)]
        environments = [psutil.Process(pid).environ() for _, pid in held(tmp_path)]
        assert {seen["CUDA_VISIBLE_DEVICES"] for seen in environments} == {"x", "z"}
        assert environments[0].get("OMP_NUM_THREADS") == os.environ.get("OMP_NUM_THREADS")
        workers[0].kill()
        drive(executor, lambda: len(held(tmp_path)) == 3)
        workers += [psutil.Process(pid).parent().parent() for _, pid in held(tmp_path) if psutil.pid_exists(pid)]
        (tmp_path / "go").touch()
        assert [next_ended(executor)[1].state for _ in range(2)] == ["done", "done"]
    wait_until(lambda: not any(map(runs, workers)))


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
        open_cluster(ClusterRequest((0, 2), None, set(), False), tmp_path, notes)


def test_a_worker_that_cannot_start_is_reported(tmp_path, notes, monkeypatch):
    (tmp_path / "dask.py").write_text("raise ImportError('half installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(TunerError, match="The workers do not start: ImportError: half installed"):
        open_cluster(ClusterRequest((0,), None, set(), False), tmp_path, notes)


def test_the_ports_refuse_a_client_without_the_credentials(guarded, tmp_path, notes):
    """Each listens for TLS alone, and drops a peer that cannot show the cluster's certificate."""
    from distributed import Security
    from distributed.core import rpc

    async def ask(address, security):
        anyone = security.get_connection_args("client")
        if anyone["ssl_context"]:  # so that it is the server that refuses
            anyone["ssl_context"].verify_mode = ssl.CERT_NONE
        async with rpc(address, connection_args=anyone, timeout=0.3) as server:
            return await server.identity()

    earlier = set(psutil.Process().children(recursive=True))
    with closing(open_cluster(ClusterRequest((0,), None, set(), False), tmp_path, notes)) as executor:
        family = set(psutil.Process().children(recursive=True)) - earlier
        ports = [link.laddr.port for each in family for link in each.net_connections() if not link.raddr]
        assert len(ports) == 3  # the scheduler, the nanny and the worker
        for port in ports:
            assert asyncio.run(ask(f"tls://127.0.0.1:{port}", executor._client.security))["type"]
            for scheme, security in ("tcp", Security()), ("tls", Security.temporary()):
                with pytest.raises(OSError):
                    asyncio.run(ask(f"{scheme}://127.0.0.1:{port}", security))
        assert run(executor, job(jobs.echo)).state == "done"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_all_is_on_loopback_and_nothing_outlives_the_tuner(rig, guarded, stop):
    rig.script({"build": "hang"})
    rig.environment |= guarded
    with rig.start(*rig.sweep("--devices=0")) as process:
        try:
            wait_until(lambda: rig.log("hanging"))
            family = psutil.Process(process.pid).children(recursive=True)
            assert listening([psutil.Process(process.pid), *family]) == ["127.0.0.1"] * 3
        finally:
            process.send_signal(stop)
        said = process.communicate()[1]
    wait_until(lambda: not any(map(runs, family)))
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert said.strip().endswith(f"--continue --tuningCacheFile {rig.cache} --devices=0"), said
