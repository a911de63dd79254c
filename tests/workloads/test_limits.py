"""Input past a limit is refused from its size or its headers, before it is held in memory."""

import contextlib
import io
import os
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from workloads import catalog, files, memory
from workloads.errors import WorkloadError


def load(name, path):
    return catalog.get(name).problem(None, path, 0)


def headers_alone(path, compression=zipfile.ZIP_DEFLATED, **shapes):
    """Reading any array's numbers would fail with another message."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, shape in shapes.items():
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
            archive.writestr(f"{name}.npy", header.getvalue())
    return path


TEXT_FILES = [("knapsack", "items.txt"), ("knapsack", "budget.json"), ("graph-conv", "edges.txt")]


@pytest.mark.parametrize(("name", "file"), TEXT_FILES)
def test_a_text_file_is_refused_by_its_size(tmp_path, name, file):
    with (tmp_path / file).open("wb") as sparse:
        sparse.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(WorkloadError, match="over the limit of 1,073,741,824"):
        load(name, tmp_path / file)


@contextlib.contextmanager
def piped(path, data, is_endless):
    def write():
        with contextlib.suppress(BrokenPipeError), path.open("wb", buffering=0) as pipe:
            while pipe.write(data) and is_endless:
                pass

    os.mkfifo(path)
    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    yield path
    writer.join()


@pytest.mark.parametrize(("name", "file"), TEXT_FILES)
def test_an_endless_stream_is_refused(tmp_path, monkeypatch, name, file):
    monkeypatch.setattr(files, "MAX_STREAM_BYTES", 2**20)
    with piped(tmp_path / file, b"1 2\n" * 4096, True) as pipe, pytest.raises(WorkloadError, match="for a stream"):
        load(name, pipe)


def test_a_stream_that_ends_is_read(tmp_path):
    with piped(tmp_path / "items", "2 5\n3 4\n7 2".encode("utf-16"), False) as pipe:
        assert load("knapsack", pipe).instance.values == [3, 7]


def test_letters_and_line_ends_may_straddle_the_chunks_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 1)
    (tmp_path / "text").write_bytes("é 1\r\n\r\n2 €".encode("utf-16"))
    assert [(line.number, line.text) for line in files.read_lines(tmp_path / "text")] == [(1, "é 1"), (3, "2 €")]


def test_an_archive_must_be_a_file():
    with pytest.raises(WorkloadError, match="not a regular file"):
        load("transport", Path("/dev/zero"))


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("transport", {"M": (2**15, 2**15), "a": (2**15,), "b": (2**15,)}, "'M'.*over the limit of 536,870,912"),
        ("transport", {"M": (2**14, 2**14), "a": (2**14,), "b": (2**14,)}, "needs about 13 GiB"),
        ("transport", {"M": (2**13, 2**13), "a": (2**13,)}, "'b': it is missing"),
        ("transport", {"M": (2, 2), "a": (2**27,), "b": (2,)}, "'a': it has 134217728 entries"),
        ("transport", {"M": (2, 2), "a": (2,), "b": (2,), "eta": (2**27,)}, "'eta': its shape"),
        ("transport", {"M": (-2, 2**27), "a": (2,), "b": (2,)}, "'M': its shape"),
        ("graph-conv", {"edges": (2**40, 2)}, "'edges'.*over the limit"),
        ("graph-conv", {"edges": (2**13, 2**13)}, "'edges': its shape"),
        ("graph-conv", {"edges": (2**26, 2), "features": (2**20, 2**7)}, "needs about 13 GiB"),
        ("graph-attention", {"edges": (2**25, 2), "query": (2**20, 4, 4), "key": (2**20, 4, 4)}, "'value': it is miss"),
    ],
)
def test_an_archive_is_refused_from_its_headers(tmp_path, monkeypatch, name, shapes, message):
    monkeypatch.setattr(memory, "installed_bytes", lambda: 2**34)
    with pytest.raises(WorkloadError, match=message):
        load(name, headers_alone(tmp_path / "big.npz", **shapes))


def test_a_compression_that_cannot_be_read_in_bounded_pieces_is_refused(tmp_path):
    with pytest.raises(WorkloadError, match="compression method"):
        load("graph-conv", headers_alone(tmp_path / "g.npz", zipfile.ZIP_BZIP2, edges=(1, 2)))
