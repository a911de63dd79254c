"""Workers that differ, share a device, come late, fall sick or die."""

import itertools

import pytest

from tests.standins.rig import wait_until
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import drive, held, job, next_ended, run, run_all
from tuner.core.errors import TunerError

pytest.importorskip("distributed", reason="the `cluster` extra is not installed")


def test_jobs_spread_over_devices_and_a_late_worker_joins_in(cluster, connect, notes, tmp_path):
    executor = connect(cluster.address)
    for _ in range(2):
        executor.submit(job(jobs.hold, folder=str(tmp_path)))
    cluster.add("a", "--nthreads=4")
    drive(executor, lambda: held(tmp_path))
    assert executor.slots() == 1
    cluster.add("b")
    drive(executor, lambda: len(held(tmp_path)) == 2)
    assert executor.slots() == 2
    (tmp_path / "go").touch()
    assert {next_ended(executor)[1].result for _ in range(2)} == {"a", "b"}
    assert "shares a device" not in notes.text


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_workers_threads_and_sweeps_on_one_device_take_turns(cluster, connect, notes, backend):
    for name in "ab":
        cluster.add(name, "--nthreads=3", CUDA_VISIBLE_DEVICES="same")
    sweeps = [connect(cluster.address, backend) for _ in range(2)]
    # As in a real sweep, a probe visits every worker. Dask may give all of one sweep's jobs to the same one.
    sweeps[0].require(job(jobs.describe), {"device": "G1", "version": "1"})
    drive(sweeps[0], lambda: "shares a device with worker" in notes.text and sweeps[0].slots() == 2)
    order = [sweeps[0]] * 3 + [sweeps[1]]
    for sweep in order:
        sweep.submit(job(jobs.span))
    spans = sorted(next_ended(sweep)[1].result for sweep in order)
    assert {worker for _, _, worker in spans} == {"a", "b"}
    assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans))


def test_the_commonest_kind_is_chosen_and_the_others_are_left_out(cluster, connect, notes):
    for name, environment in {"a": {"BROKEN": "1"}, "b": {"MODEL": "G2"}, "c": {}, "d": {}}.items():
        cluster.add(name, **environment)
    executor = connect(cluster.address)
    executor.require(job(jobs.describe), {})
    assert run(executor, job(jobs.describe)).result["device"] == "G1"
    executor.require(job(jobs.describe), {"device": "G1", "version": "1"})
    drive(executor, lambda: executor.slots() == 2)
    assert {outcome.result["worker"] for outcome in run_all(executor, [job(jobs.echo)] * 4)} == {"c", "d"}
    assert "Worker a is left out: The NVIDIA driver sees no GPU." in notes.text
    assert "Worker b is left out: its device is G2, and the sweep's is G1." in notes.text
    wait_until(lambda: not cluster.children("a") and not cluster.children("b"))


def test_where_every_worker_has_another_tuner_the_error_says_so(cluster, connect, monkeypatch):
    monkeypatch.setattr("tuner.execution.cluster.dispatcher.tuner_version", lambda: "9.9")
    monkeypatch.setattr("tuner.execution.cluster.roster.GRACE_SECONDS", 0)
    cluster.add("a")
    with pytest.raises(TunerError, match=r"No worker can run this sweep: it has tuner .+, and the sweep has 9\.9"):
        run(connect(cluster.address), job(jobs.echo))


def test_the_wait_for_a_worker_ends_when_dasks_setting_says(cluster, connect):
    import dask

    with dask.config.set({"distributed.scheduler.no-workers-timeout": "100ms"}):
        executor = connect(cluster.address)
    with pytest.raises(TunerError, match="No worker has been at hand"):
        run(executor, job(jobs.echo))


@pytest.mark.parametrize(
    ("sickness", "reason"),
    [(jobs.crash, "an engine that works elsewhere fails on it: crashed"), (jobs.fill_disk, "Cannot write in")],
)
def test_a_sick_worker_is_left_out_and_no_job_is_blamed(cluster, connect, notes, sickness, reason):
    for name in "ab":
        cluster.add(name)
    executor = connect(cluster.address)
    drive(executor, lambda: executor.slots() == 2)
    outcomes = run_all(executor, [job(sickness, control=job(jobs.crash, on="a"), on="a")] * 3)
    assert [(outcome.state, outcome.result) for outcome in outcomes] == [("done", "b")] * 3
    assert f"Worker a is left out: {reason}" in notes.text


def test_a_worker_that_runs_engines_but_cannot_build_gets_no_job_blamed(cluster, connect, notes):
    cluster.add("a")
    executor = connect(cluster.address)
    assert run(executor, job(jobs.crash)).state == "crashed"  # there is no other device to ask
    cluster.add("b")
    drive(executor, lambda: executor.slots() == 2)
    assert [outcome.state for outcome in run_all(executor, [job(jobs.crash)] * 2)] == ["crashed"] * 2
    assert "left out" not in notes.text
    for _ in range(20):  # Dask chooses the worker
        outcomes = run_all(executor, [job(jobs.crash, control=job(jobs.echo), on="a")] * 2)
        assert [(outcome.state, outcome.result) for outcome in outcomes] == [("done", "b")] * 2
        if executor.slots() == 1:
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
    assert f"Worker {first} has gone" in notes.text


def test_a_job_that_keeps_killing_workers_is_given_up(cluster, connect):
    for name in "abcd":
        cluster.add(name)
    executor = connect(cluster.address, "onnxruntime")
    outcome = run(executor, job(jobs.kill_worker))
    assert (outcome.state, outcome.error) == ("crashed", "was given up after 3 workers died while running it")
    executor.discard(outcome)
    assert run(executor, job(jobs.echo)).state == "done"
    assert sum(cluster.processes[name].is_alive() for name in "abcd") == 1
