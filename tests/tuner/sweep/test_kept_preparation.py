import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from tests.standins.rig import QUICK, on, write_doubler
from tests.tuner.backends.ort import models
from tuner.core.errors import OutOfTimeError
from tuner.measure.job_queue import JobQueue
from tuner.measure.service import Measurer
from tuner.store.folder import PREPARED
from tuner.store.reading import read_cache

TWO = "--tuneBuildRoutes=-a=*"


@pytest.fixture
def preparations(monkeypatch):
    """One entry for each job that prepares."""
    jobs, submit = [], JobQueue.submit

    def counting(queue, job):
        if job.function.endswith("prepare:run"):
            jobs.append(job)
        return submit(queue, job)

    monkeypatch.setattr(JobQueue, "submit", counting)
    return jobs


def run_out(*_):
    raise OutOfTimeError("late")


@pytest.fixture
def kept(rig, cli, preparations, monkeypatch):
    """The folder of a sweep whose time ran out between preparing and writing its cache."""
    rig.script(on("-a", time=0.5))
    with monkeypatch.context() as patch:
        patch.setattr("tuner.sweep.new_sweep.check_size", run_out)
        ran = cli(*rig.sweep(TWO, "--tuningTimeOut=500", "--saveEngine=e.onnx"))
    assert (ran.code, rig.cache.exists(), len(preparations)) == (2, False, 1)
    assert "is kept for --continue" in ran.err
    return rig.engines / PREPARED


def test_continue_alone_takes_up_a_sweep_that_has_no_cache_and_then_clears_up(cli, kept, preparations):
    assert stat.S_IMODE(kept.stat().st_mode) == 0o700
    summary = cli("run", "--continue", "--iterations=6", "--json").json
    assert (summary["verdict"], len(preparations)) == ("faster", 1)
    assert Path("e.onnx").is_file() and not kept.exists()


def test_a_search_of_precisions_keeps_its_calibration_and_hints(cli, preparations, tmp_path, monkeypatch):
    def interrupt(_, prepared):
        if any(region.losses for region in prepared.regions):
            raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    models.chain(tmp_path / "m.onnx", (32,) * 4)
    [sample, *_] = models.samples(tmp_path / "m.onnx")
    Path("samples").mkdir()
    for number in range(12):
        np.savez(f"samples/{number}.npz", x=np.roll(sample["x"], number))
    flags = "--backend=onnxruntime", "--int8", "--accuracyAlgorithm=cos", "--accuracyThreshold=2e-4", "--maxTrials=5"
    with monkeypatch.context() as patch:
        patch.setattr("tuner.sweep.search_loop.store_losses", interrupt)
        cli("run", "--model=m.onnx", "--loadInputs=samples", "--tuningTimeOut=500", *flags, *QUICK)
    assert not any("loss" in hint for hint in read_cache(tmp_path / "m.tuning.jsonl").hints.values())

    monkeypatch.setattr(Measurer, "measure_hints", lambda *_: True)
    assert cli("run", "--continue").code == 0
    hints = read_cache(tmp_path / "m.tuning.jsonl").hints
    assert len(preparations) == 1 and any("loss" in hint for hint in hints.values())


def test_continue_alone_spares_an_engine_that_another_sweep_has_saved_since(rig, cli, kept):
    assert cli("run", f"--model={rig.model}", "--setBuildRoute=-b=on", "--saveEngine=e.onnx", *QUICK).code == 0
    theirs = Path("e.onnx").read_bytes()
    ran = cli("run", "--continue")
    assert (ran.code, "Give --saveEngine yourself" in ran.err) == (2, True)
    assert cli("run", "--continue", "--saveEngine=mine.onnx").code == 0
    assert Path("e.onnx").read_bytes() == theirs


def test_continue_alone_does_not_take_an_older_sweep_for_the_one_that_was_cut_short(rig, cli, monkeypatch):
    rig.script(on("-a", time=0.5, error=0.01))
    older = rig.sweep(TWO, "--accuracyAlgorithm=lInf", "--accuracyThreshold=1")
    assert cli(*older).code == 0
    assert cli(*rig.sweep("--tuneBuildRoutes=-nothing=*")).code == 2
    assert cli("run", "--continue").code == 0
    with monkeypatch.context() as patch:
        patch.setattr("tuner.sweep.new_sweep.check_size", run_out)
        assert "late" in cli(*rig.sweep(TWO, "--accuracyThreshold=1e-6", "--tuningTimeOut=500")).err
    ran = cli("run", "--continue")
    assert (ran.code, "still holds an older one" in ran.err) == (2, True)
    assert cli(*older, "--continue").code == cli("run", "--continue").code == 0


def copy(rig, kept):
    shutil.copytree(kept.rename(kept.with_name("theirs")), kept)


def damage(rig, kept):
    references = next(kept.rglob("0.references"))
    references.write_bytes(references.read_bytes()[:-4] + b"\xff" * 4)


def change_the_model(rig, kept):
    write_doubler(rig.model, doc="another")


@pytest.mark.parametrize("change", [copy, damage, change_the_model, "--seed=1", "--overwrite"])
def test_it_is_not_reused_where_it_may_be_wrong(rig, cli, kept, preparations, change):
    flags = [change]
    if callable(change):
        change(rig, kept)
        flags = []
    assert cli(*rig.sweep(TWO, "--maxTrials=1", *flags)).code == 0
    assert len(preparations) == 2


def test_a_link_in_its_place_is_not_followed(rig, cli, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "theirs").touch()
    rig.engines.mkdir()
    (rig.engines / PREPARED).symlink_to(tmp_path)
    assert cli(*rig.sweep(TWO, "--maxTrials=1")).code == 0
    assert [path.name for path in (tmp_path / "files").iterdir()] == ["theirs"]


def test_a_command_that_is_refused_leaves_nothing(rig, cli):
    assert cli(*rig.sweep("--tuneBuildRoutes=-nothing=*")).code == 2
    assert not rig.engines.exists()


def test_the_timing_effort_may_change_and_is_stored(rig, cli):
    assert cli(*rig.sweep(TWO, "--maxTrials=1")).code == 0
    assert cli("run", "--continue", "--maxTrials=2", "--iterations=7", "--warmUp=1").code == 0
    settings = rig.rows("settings")[-1]["settings"]
    assert (settings["iterations"], settings["warmUp"], len(rig.rows("trial"))) == (7, 1, 2)
