"""Workers that differ, share a device, come late, fall sick or die."""

import itertools
import time
from contextlib import closing

import pytest

from tests.standins.rig import ROOT
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import drive, held, job, next_ended, run, run_all
from tuner.core.errors import TunerError
from tuner.execution.local import LocalExecutor

pytest.importorskip("distributed", reason="the `cluster` extra is not installed")


def has_workers(executor, count):
    return executor.slots() == count + 1  # one task is kept waiting, for an adaptive cluster to see


def test_jobs_spread_over_devices_and_a_late_worker_joins_in(cluster, connect, tmp_path):
    executor = connect(cluster.address)
    executor.submit(job(jobs.hold, folder=str(tmp_path)))
    cluster.add("a", "--nthreads=4")
    drive(executor, lambda: held(tmp_path))
    assert has_workers(executor, 1)
    cluster.add("b")
    drive(executor, lambda: has_workers(executor, 2))
    executor.submit(job(jobs.hold, folder=str(tmp_path)))
    drive(executor, lambda: len(held(tmp_path)) == 2)
    (tmp_path / "go").touch()
    assert {next_ended(executor)[1].result for _ in range(2)} == {"a", "b"}


def test_a_job_that_is_queued_behind_a_long_one_moves_to_an_idle_worker(cluster, connect, tmp_path):
    cluster.add("a", "--nthreads=4")
    executor = connect(cluster.address)
    executor.submit(job(jobs.hold, folder=str(tmp_path)))
    drive(executor, lambda: held(tmp_path))
    executor.submit(job(jobs.echo))
    cluster.add("b")
    assert next_ended(executor)[1].result["worker"] == "b"


@pytest.mark.parametrize("device", ["gpu:0", "cpu"])
def test_workers_threads_and_a_local_sweep_on_one_device_take_turns(
    cluster, connect, notes, tmp_path, monkeypatch, device
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "same")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in "ab":
        cluster.add(name, "--nthreads=3", CUDA_VISIBLE_DEVICES="same")
    executor = connect(cluster.address)
    with closing(LocalExecutor(tmp_path, notes.note)) as local:
        local.submit(job(jobs.hold, device=device, folder=str(tmp_path)))
        drive(local, lambda: held(tmp_path))
        drive(executor, lambda: has_workers(executor, 2))
        for _ in range(4):
            executor.submit(job(jobs.span, device=device))
        drive(executor, lambda: all(f"Worker {name}: Waiting for {device[:3].upper()} " in notes.text for name in "ab"))
        released = time.monotonic()
        (tmp_path / "go").touch()
        spans = sorted(next_ended(executor)[1].result for _ in range(4))
    assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise([(0, released), *spans]))


def test_the_commonest_kind_is_chosen_and_the_others_are_left_out(cluster, connect, notes):
    for name, environment in {"a": {"BROKEN": "1"}, "b": {"MODEL": "G2"}, "c": {}, "d": {}}.items():
        cluster.add(name, **environment)
    executor = connect(cluster.address)
    executor.require(job(jobs.describe), {})
    assert run(executor, job(jobs.describe)).result["device"] == "G1"
    executor.require(job(jobs.describe), {"device": "G1", "version": "1"})
    drive(executor, lambda: has_workers(executor, 2))
    assert {outcome.result["worker"] for outcome in run_all(executor, [job(jobs.echo)] * 4)} == {"c", "d"}
    assert "Worker a is left out: The NVIDIA driver sees no GPU." in notes.text
    assert "Worker b is left out: its device is G2, and the sweep's is G1." in notes.text


def test_where_every_worker_has_another_tuner_the_error_says_so(cluster, connect, monkeypatch):
    monkeypatch.setattr("tuner.execution.cluster.pool.code_digest", lambda: "9.9")
    monkeypatch.setattr("tuner.execution.cluster.pool.GRACE_SECONDS", 1)
    cluster.add("a")
    with pytest.raises(TunerError, match=r"No worker can run this sweep: it has tuner .+, and the sweep has 9\.9"):
        run(connect(cluster.address), job(jobs.echo))


def test_the_wait_for_a_worker_ends_when_dasks_setting_says(cluster, connect):
    import dask

    setting = {"distributed.scheduler.no-workers-timeout": "100ms"}
    with dask.config.set(setting), pytest.raises(TunerError, match="No worker has been at hand"):
        run(connect(cluster.address), job(jobs.echo))


@pytest.mark.parametrize(
    ("sickness", "reason"),
    [(jobs.crash, "an engine that works elsewhere fails on it: crashed"), (jobs.fill_disk, "Cannot write in")],
)
def test_a_sick_worker_is_left_out_and_no_job_is_blamed(cluster, connect, notes, sickness, reason):
    for name in "ab":
        cluster.add(name)
    executor = connect(cluster.address)
    drive(executor, lambda: has_workers(executor, 2))
    outcomes = run_all(executor, [job(sickness, control=job(jobs.crash, on="a"), on="a")] * 3)
    assert [(outcome.state, outcome.result) for outcome in outcomes] == [("done", "b")] * 3
    assert f"Worker a is left out: {reason}" in notes.text


def test_a_worker_that_runs_engines_but_cannot_build_gets_no_job_blamed(cluster, connect, notes):
    cluster.add("a")
    executor = connect(cluster.address)
    assert run(executor, job(jobs.crash)).state == "crashed"  # there is no other device to ask
    cluster.add("b")
    drive(executor, lambda: has_workers(executor, 2))
    assert [outcome.state for outcome in run_all(executor, [job(jobs.crash)] * 2)] == ["crashed"] * 2
    assert "left out" not in notes.text
    for _ in range(20):  # Dask chooses the worker
        outcomes = run_all(executor, [job(jobs.crash, control=job(jobs.echo), on="a")] * 2)
        assert [(outcome.state, outcome.result) for outcome in outcomes] == [("done", "b")] * 2
        if has_workers(executor, 1):
            break
    assert "Worker a is left out: jobs that work elsewhere keep failing on it: crashed" in notes.text


def test_a_lost_workers_job_ends_there_and_runs_again_elsewhere(cluster, connect, notes, tmp_path):
    import psutil

    from tests.tuner.execution.cluster.nodes import runs

    for name in "ab":
        cluster.add(name)
    executor = connect(cluster.address)
    ticket = executor.submit(job(jobs.hold, folder=str(tmp_path)))
    drive(executor, lambda: held(tmp_path))
    [(first, pid)] = held(tmp_path)
    process = psutil.Process(pid)
    cluster.kill(first)
    drive(executor, lambda: len(held(tmp_path)) == 2 and not runs(process))
    (tmp_path / "go").touch()
    ended, outcome = next_ended(executor)
    assert (ended, outcome.state, {first, outcome.result}) == (ticket, "done", {"a", "b"})
    drive(executor, lambda: f"Worker {first} has gone" in notes.text)  # Dask may rerun the job before this is seen


def test_a_job_that_keeps_killing_workers_is_given_up_and_one_queued_behind_it_is_not(cluster, connect, tmp_path):
    executor = connect(cluster.address)
    deadly, innocent = executor.submit(job(jobs.kill_worker, folder=str(tmp_path))), None
    for name in "abc":
        (tmp_path / "go").unlink(missing_ok=True)
        cluster.add(name)
        drive(executor, lambda name=name: name in dict(held(tmp_path)))
        innocent = innocent or executor.submit(job(jobs.echo))
        assert executor.wait(0.1) is None
        (tmp_path / "go").touch()
        cluster.processes[name].join()
    ticket, outcome = next_ended(executor)
    assert (ticket, outcome.error) == (deadly, "was given up after 3 workers died while running it")
    executor.discard(outcome)
    cluster.add("d")
    ticket, outcome = next_ended(executor)
    assert (ticket, outcome.state) == (innocent, "done")


def test_a_worker_without_the_tuner_is_left_out(cluster, connect, notes):
    cluster.add("a", "--preload=import sys; sys.modules['tuner.execution.cluster.plugin'] = None")
    cluster.add("b")
    executor = connect(cluster.address)
    drive(executor, lambda: "is left out: it needs the same tuner installed" in notes.text)
    assert {outcome.result["worker"] for outcome in run_all(executor, [job(jobs.echo)] * 3)} == {"b"}
