"""Files between the tuner and workers that share no folder with it."""

from pathlib import Path

import pytest

from tests.standins.rig import wait_until
from tests.tuner.execution.cluster import jobs
from tests.tuner.execution.cluster.jobs import file_set, job, run
from tuner.core.errors import TunerError
from tuner.execution.cluster.files import accept, chunks, copy_of, missing, write
from tuner.execution.protocol import FilesLost


@pytest.fixture
def executor(cluster, connect):
    cluster.add("a")
    return connect(cluster.address)


@pytest.fixture
def model(tmp_path):
    return file_set(tmp_path / "in", {"model.onnx": b"graph"})


def copying(files):
    path = f"{files.folder}/model.onnx"
    return job(jobs.copy, {path: files}, paths=[path])


def test_an_error_names_the_users_file_and_not_the_workers_copy(executor, tmp_path):
    samples = file_set(tmp_path / 'my "ä" samples', {"0.npz": b""})
    path = f"{samples.folder}/0.npz"
    outcome = run(executor, job(jobs.refuse_file, {samples.folder: samples, path: samples}, path=path))
    assert outcome.error == f"{path} is empty."


def test_files_travel_once_and_nothing_stays_behind(cluster, executor, model, tmp_path):
    first = run(executor, copying(model))
    assert sorted(path.parent.name == "0" for path in cluster.files("a")) == [False, True]
    executor.discard(first)
    wait_until(lambda: len(cluster.files("a")) == 1)

    moved = file_set(tmp_path / "moved", {"model.onnx": b"graph"})
    Path(moved.folder, "model.onnx").unlink()
    second = run(executor, copying(moved))
    assert (second.result, second.files) == (first.result, first.files)
    executor.close()
    wait_until(lambda: not cluster.files("a") and not cluster.children("a"))


def test_files_are_lost_with_their_worker(cluster, executor, model, tmp_path):
    outcome = run(executor, copying(model))
    cluster.kill("a")
    with pytest.raises(FilesLost):
        executor.fetch(outcome, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_damaged_engine_is_refused_and_its_worker_left_out(cluster, executor, model, notes, tmp_path):
    outcome = run(executor, copying(model))
    next(path for path in cluster.files("a") if path.parent.name == "0").write_bytes(b"grapH")
    with pytest.raises(FilesLost):
        executor.fetch(outcome, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    executor.wait(0)
    assert "Worker a is left out: 0/model.onnx came back from it damaged" in notes.text


def test_a_folder_that_cannot_be_written_here_is_no_workers_fault(executor, model, tmp_path):
    outcome = run(executor, copying(model))
    with pytest.raises(TunerError, match="Cannot write"):
        executor.fetch(outcome, tmp_path / "in" / "model.onnx" / "out")


def test_a_file_that_has_changed_since_it_was_hashed_stops_the_sweep(executor, model):
    Path(model.folder, "model.onnx").write_bytes(b"other")
    with pytest.raises(TunerError, match=r"model\.onnx has changed during the sweep"):
        run(executor, copying(model))


def test_a_worker_takes_only_what_matches_its_hash(model, tmp_path):
    [[(path, offset, _)]] = chunks([model], tmp_path / "worker")
    write([(path, offset, b"grapH")])
    with pytest.raises(OSError, match=r"model\.onnx reached it damaged"):
        accept([model], tmp_path / "worker")
    assert missing([model], tmp_path / "worker") == [model]


def test_files_of_any_size_arrive_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.execution.cluster.files.CHUNK_BYTES", 4)
    sets = [file_set(tmp_path / str(size), {"a/b": bytes(range(size)), "c": b""}) for size in (0, 3, 4, 8, 9)]
    for chunk in chunks(sets, tmp_path / "worker"):
        assert sum(len(piece) for _, _, piece in chunk) < 8
        write(chunk)
    accept(sets, tmp_path / "worker")
    assert copy_of(sets[-1], tmp_path / "worker", f"{tmp_path}/9/a/b").read_bytes() == bytes(range(9))
    assert not missing(sets, tmp_path / "worker")
