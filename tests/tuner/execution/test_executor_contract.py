"""What the sweep relies on from any executor."""

import os
from contextlib import closing

import psutil
import pytest

from tests.standins.rig import ROOT, wait_until
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import Notes, drive, file_set, held, job, run, run_all
from tuner.core.files import sha256
from tuner.execution.cluster.entry import open_cluster
from tuner.execution.cluster.request import ClusterRequest
from tuner.execution.local import LocalExecutor


@pytest.fixture(scope="module", params=["local", "dask"])
def make_executor(request, tmp_path_factory):
    if request.param == "local":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT))
            yield lambda: LocalExecutor(tmp_path_factory.mktemp("work"), Notes().note)
        return
    pytest.importorskip("distributed", reason="the `cluster` extra is not installed")
    from tests.tuner.execution.cluster.nodes import Cluster

    with closing(Cluster(tmp_path_factory.mktemp("nodes"))) as cluster:
        cluster.add("a")
        settings = ClusterRequest((), cluster.address, set(), False)
        yield lambda: open_cluster(settings, tmp_path_factory.mktemp("work"), Notes())


@pytest.fixture(scope="module")
def executor(make_executor):
    with closing(make_executor()) as executor:
        yield executor


def test_each_job_has_its_own_ticket_and_process(executor):
    outcomes = run_all(executor, [job(jobs.echo, number=number, text="ε\n") for number in range(3)])
    assert [outcome.result["request"] for outcome in outcomes] == [{"number": n, "text": "ε\n"} for n in range(3)]
    assert len({os.getpid(), *(outcome.result["pid"] for outcome in outcomes)}) == 4
    assert all(outcome.state == "done" and outcome.seconds > 0 for outcome in outcomes)


def test_a_job_does_not_inherit_the_allocator_setting_that_dask_gives_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    with closing(LocalExecutor(tmp_path, Notes().note)) as executor:
        assert run(executor, job(jobs.allocator_setting)).result == "unset"


def test_with_nothing_out_there_is_room_and_no_news(executor):
    assert executor.slots() >= 1
    assert executor.wait(0.01) is None


def test_a_device_runs_one_job_at_a_time(executor):
    first, second = sorted(outcome.result for outcome in run_all(executor, [job(jobs.span)] * 2))
    assert first[1] < second[0]


def test_files_go_in_and_come_out_whole(executor, tmp_path):
    contents = {"model.onnx": b"graph", "weights/ä b.bin": os.urandom(9 << 20), "empty.bin": b""}
    files = file_set(tmp_path / "in", contents)
    paths = [files.folder, f"{files.folder}/model.onnx"]
    outcome = run(executor, job(jobs.copy, dict.fromkeys(paths, files), paths=paths))
    executor.fetch(outcome, tmp_path / "out")
    executor.discard(outcome)
    expected = {f"0/{name.rpartition('/')[2]}": sha for name, sha in files.hashes.items()}
    assert outcome.files == expected | {"1/model.onnx": files.hashes["model.onnx"]}
    assert {name: sha256(tmp_path / "out" / name) for name in outcome.files} == outcome.files


@pytest.mark.parametrize(
    ("function", "state", "error"),
    [
        (jobs.crash, "crashed", "crashed (SIGSEGV) while building"),
        (jobs.refuse, "refused", "Give another model."),
        (jobs.hold, "timed-out", "stopped at the limit of 0.3 s"),
    ],
)
def test_a_failure_costs_one_job(executor, tmp_path, function, state, error):
    limit = 0.3 if state == "timed-out" else None
    outcome = run(executor, job(function, time_limit=limit, control=job(jobs.echo), folder=str(tmp_path)))
    executor.discard(outcome)
    assert (outcome.state, outcome.error[: len(error)]) == (state, error)
    assert run(executor, job(jobs.echo)).state == "done"


def test_a_requirement_that_holds_changes_nothing(executor):
    executor.require(job(jobs.describe), {"device": "G1"})
    assert run(executor, job(jobs.echo)).state == "done"


def test_cancelled_jobs_end_and_are_not_reported(executor, tmp_path):
    for _ in range(2):
        executor.submit(job(jobs.hold, folder=str(tmp_path)))
    drive(executor, lambda: held(tmp_path))
    executor.cancel()
    assert run(executor, job(jobs.echo)).state == "done"
    [(_, pid)] = held(tmp_path)
    assert not psutil.pid_exists(pid)
    assert executor.wait(0.05) is None


def test_closing_ends_the_job_and_its_helper(make_executor, executor, tmp_path):
    closed = make_executor()
    closed.submit(job(jobs.hold, folder=str(tmp_path)))
    drive(closed, lambda: held(tmp_path))
    process = psutil.Process(held(tmp_path)[0][1])
    helper = process.parent()
    closed.close()
    closed.close()
    wait_until(lambda: not process.is_running() and not helper.is_running())
