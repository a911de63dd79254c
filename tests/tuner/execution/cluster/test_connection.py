"""Addresses, TLS, and Dask's absence."""

import shutil
import socket
import subprocess
import sys

import pytest

from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import file_set, job, run
from tuner.core.errors import TunerError


@pytest.mark.parametrize("flag", ["--devices=0,1", "--scheduler=tcp://127.0.0.1:0"])
def test_without_dask_the_error_names_the_extra(cli, rig, monkeypatch, flag):
    for name in [name for name in sys.modules if name.startswith("tuner.execution.cluster.")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("dask", "distributed"):
        monkeypatch.setitem(sys.modules, name, None)
    ran = cli(*rig.sweep(flag))
    assert ran.code == 2
    assert f"{flag.partition('=')[0]} needs Dask" in ran.err and "`cluster` extra" in ran.err


def test_with_neither_flag_a_sweep_never_imports_dask(cli, rig, monkeypatch):
    for name in ("dask", "distributed", "tuner.execution.cluster", "tuner.execution.cluster.entry"):
        monkeypatch.setitem(sys.modules, name, None)
    assert cli(*rig.sweep("--maxTrials=2")).code == 0


@pytest.mark.parametrize("address", ["127.0.0.1", "tcp://127.0.0.1:x", "127.0.0.1:70000", "http://127.0.0.1:0", "://"])
def test_a_malformed_address_is_refused(address):
    pytest.importorskip("distributed", reason="the `cluster` extra is not installed")
    from tuner.execution.cluster.connection import connect

    with pytest.raises(TunerError, match="takes an address such as tcp://host:8786"):
        connect(address)


def test_an_unreachable_scheduler_is_an_error_that_leaves_the_cache_alone(cli, rig):
    dask = pytest.importorskip("dask", reason="the `cluster` extra is not installed")
    assert cli(*rig.sweep("--maxTrials=1")).code == 0
    before = rig.cache.read_bytes()
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        ran = cli(*rig.sweep(f"--scheduler={address}", "--continue", "--maxTrials=3"))
    assert ran.code == 2
    assert f"error: Cannot reach the Dask scheduler at {address}" in ran.err and "Traceback" not in ran.err
    assert rig.cache.read_bytes() == before


def certificate(folder):
    folder.mkdir()
    key, cert = folder / "key.pem", folder / "cert.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    return str(key), str(cert)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is needed to make certificates")
def test_tls_follows_dasks_settings(make_cluster, connect, tmp_path):
    import dask

    def settings(key, cert):
        tls = {"ca-file": cert, "client.key": key, "client.cert": cert}
        chosen = {f"distributed.comm.tls.{name}": value for name, value in tls.items()}
        return dask.config.set(chosen | {"distributed.comm.timeouts.connect": "5s"})

    key, cert = certificate(tmp_path / "ours")
    cluster = make_cluster(f"--tls-ca-file={cert}", f"--tls-cert={cert}", f"--tls-key={key}", protocol="tls")
    cluster.add("a")
    assert cluster.address.startswith("tls://127.0.0.1:")
    with settings(key, cert):
        files = file_set(tmp_path / "in", {"a.bin": b"weights"})
        executor = connect(cluster.address)
        executor.fetch(run(executor, job(jobs.copy, {files.folder: files}, paths=[files.folder])), tmp_path / "out")
    assert (tmp_path / "out" / "0" / "a.bin").read_bytes() == b"weights"

    advice = r"Cannot reach the Dask scheduler.*distributed\.comm\.tls"
    with settings(*certificate(tmp_path / "another")), pytest.raises(TunerError, match=advice):
        connect(cluster.address)
    with pytest.raises(TunerError, match=advice):
        connect(cluster.address)
