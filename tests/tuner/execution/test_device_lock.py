"""Jobs of different sweeps take turns on a device."""

import itertools
import os
import stat
import threading
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.standins.rig import ROOT
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import Notes, drive, held, job, next_ended, run
from tuner.execution.device import identify_cores, lock_folder, locked
from tuner.execution.local import LocalExecutor

TIMED = """
import os, time

def loss(outputs, references):
    started = time.monotonic()
    time.sleep(0.05)
    with open({log!r}, "a") as log:
        print(started, time.monotonic(), os.environ["SWEEP"], file=log)
    return 0.0
"""


def refuse_to_wait(device):
    raise TimeoutError(device)


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def make_executor(tmp_path_factory, monkeypatch, notes):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(LocalExecutor(tmp_path_factory.mktemp("work"), notes.note)))


def test_two_sweeps_started_together_never_overlap(rig, tmp_path):
    """The accuracy function runs in each trial's process, beside its timing."""
    (tmp_path / "timed.py").write_text(TIMED.format(log=str(tmp_path / "spans")))
    flags = [f"--accuracyFunction={tmp_path}/timed.py:loss", "--accuracyThreshold=1", "--tuneBuildRoutes=-.*=*"]
    with ExitStack() as stack:
        with locked(identify_cores(), refuse_to_wait):  # until both are under way
            sweeps = []
            for name in "ab":
                (tmp_path / name).mkdir()
                rig.environment |= {"SWEEP": name, "TMPDIR": str(tmp_path / name)}
                rig.cache = tmp_path / f"{name}.jsonl"
                sweeps.append(stack.enter_context(rig.start(*rig.sweep(*flags))))
            for sweep in sweeps:
                said = ""
                while "note: Waiting for CPU" not in said:
                    line = sweep.stderr.readline()
                    assert line, said
                    said += line
        for sweep in sweeps:
            said = sweep.communicate()[1]
            assert sweep.returncode == 0, said
    lines = map(str.split, (tmp_path / "spans").read_text().splitlines())
    pairs = list(itertools.pairwise(sorted((float(start), float(end), name) for start, end, name in lines)))
    assert all(earlier[1] < later[0] for earlier, later in pairs)
    assert sum(earlier[2] != later[2] for earlier, later in pairs) >= 3


def test_a_job_says_that_it_waits_and_is_not_charged_for_it(make_executor, notes):
    executor = make_executor()
    with locked(identify_cores()[-1:], refuse_to_wait):
        assert run(executor, job(jobs.echo)).state == "done"  # it needs no device
        executor.submit(job(jobs.echo, device="cpu", time_limit=1))
        drive(executor, lambda: f"Waiting for {identify_cores()[-1]}, which another job is using." in notes.text)
        assert executor.wait(1.2) is None
    outcome = next_ended(executor)[1]
    assert outcome.state == "done" and outcome.seconds < 1


def test_a_dry_run_does_not_wait(cli, rig):
    with locked(identify_cores(), refuse_to_wait):
        ran = cli(*rig.sweep("--dryRun"))
    assert ran.code == 0 and "Waiting" not in ran.err


def test_a_gpu_is_known_by_its_own_name_and_not_by_its_number(make_executor, notes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,MIG-b/1")
    executor = make_executor()
    with locked(["GPU MIG-b/1", *identify_cores()], refuse_to_wait):
        assert run(executor, job(jobs.echo, device="gpu:0")).state == "done"
        executor.submit(job(jobs.echo, device="gpu:1"))
        drive(executor, lambda: "Waiting for GPU MIG-b/1" in notes.text)
        executor.cancel()
        assert run(executor, job(jobs.echo, device="gpu:0")).state == "done"


def test_only_cores_that_overlap_exclude_each_other():
    with locked(["CPU 0", "CPU 1"], refuse_to_wait), locked(["CPU 2", "CPU 3"], refuse_to_wait):
        with pytest.raises(TimeoutError, match="CPU 3"), locked(["CPU 10", "CPU 3"], refuse_to_wait):
            pass
        with locked(["CPU 10"], refuse_to_wait):
            pass


def test_whoever_has_waited_goes_before_whoever_has_just_had_a_turn():
    is_waiting, may_look, turns = threading.Event(), threading.Event(), []

    def wait_a_turn():
        with locked(["GPU 0"], lambda device: (is_waiting.set(), may_look.wait())):
            turns.append("waiter")

    with locked(["GPU 0"], refuse_to_wait):
        threading.Thread(target=wait_a_turn, daemon=True).start()
        is_waiting.wait()
    with locked(["GPU 0"], lambda device: (may_look.set(), time.sleep(0.001))):
        turns.append("holder")
    assert turns == ["waiter", "holder"]


def test_a_killed_holder_frees_the_device(make_executor, tmp_path):
    executor = make_executor()
    executor.submit(job(jobs.hold, device="cpu", folder=str(tmp_path)))
    drive(executor, lambda: held(tmp_path))
    process = psutil.Process(held(tmp_path)[0][1])
    assert not any(file.path.endswith(".lock") for file in process.open_files())
    process.parent().kill()
    assert run(make_executor(), job(jobs.echo, device="cpu")).state == "done"


def test_the_locks_are_open_to_every_user_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_LOCK_DIR", str(tmp_path / "locks"))
    umask = os.umask(0o077)
    try:
        with locked(["GPU 0"], refuse_to_wait):
            pass
    finally:
        os.umask(umask)
    assert stat.S_IMODE(lock_folder().stat().st_mode) == 0o1777
    assert {stat.S_IMODE(path.stat().st_mode) for path in lock_folder().iterdir()} == {0o644}


def test_a_lock_folder_that_cannot_be_used_is_named_and_the_job_runs(make_executor, notes, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNER_LOCK_DIR", str(tmp_path / "file"))
    assert run(make_executor(), job(jobs.echo, device="cpu")).state == "done"
    assert f"Cannot lock the device in {tmp_path}/file" in notes.text and "Set TUNER_LOCK_DIR" in notes.text
