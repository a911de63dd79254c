import os

import onnx
import pytest

from tests.tuner.backends.ort import models
from tuner.graph.model import read_in_place
from tuner.graph.onnx_files import is_external, write_model


@pytest.fixture
def model(tmp_path):
    proto = onnx.load(models.chain(tmp_path / "m.onnx", (96, 128, 4, 4)))
    proto.graph.doc_string = proto.graph.initializer[0].doc_string = "This field comes after the weights."
    onnx.save(proto, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("kernel_copies", [True, False])
def test_streamed_weights_give_the_bytes_that_protobuf_writes(model, tmp_path, monkeypatch, kernel_copies):
    if not kernel_copies:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    outline = read_in_place(model)
    assert {is_external(tensor) for tensor in outline.graph.initializer} == {True, False}
    write_model(outline, tmp_path, tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == model.read_bytes()


def test_a_file_that_is_cut_short_meanwhile_is_an_error(model, tmp_path):
    outline = read_in_place(model)
    os.truncate(model, 20_000)
    with pytest.raises(OSError, match="ends before"):
        write_model(outline, tmp_path, tmp_path / "again.onnx")
