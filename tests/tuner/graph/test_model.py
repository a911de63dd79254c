import gzip
import random
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.tuner.data.samples.cases import node, prepare, save_model, unary
from tuner.core.errors import TunerError
from tuner.core.tensors import TensorSpec
from tuner.graph.model import model_files, read_interface, read_model
from tuner.graph.onnx_files import write_model

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 90000000\n"


def with_weight_file(folder):
    weights = {"w": np.ones((4, 4), np.float32)}
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return save_model(folder, [node("MatMul", ["x", "w"], ["y"])], {"x": [1, 4]}, {"y": [1, 4]}, weights, **options)


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())


def set_entry(path, key, value):
    def change(model):
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value

    edit(path, change)


def test_the_interface_has_types_symbols_and_unknowns(tmp_path):
    interface = read_interface(unary(tmp_path, ["batch", None, -1, "?", 0, 3], dtype="bfloat16"))
    assert interface.inputs == (TensorSpec("x", "bfloat16", ("batch", None, None, None, 0, 3)),)


def test_initialisers_are_not_inputs():
    light = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    assert [spec.name for spec in read_interface(light).inputs] == ["data_0"]


def test_an_untyped_output_gets_its_type(tmp_path):
    model = unary(tmp_path, dtype="int32")
    edit(model, lambda proto: proto.graph.output[0].ClearField("type"))
    assert read_interface(model).outputs[0].dtype == "int32"


def test_unknown_operators_are_accepted(tmp_path):
    assert read_interface(unary(tmp_path, operator="Plugin")).outputs[0].name == "y"


def test_an_input_that_is_read_as_a_shape_is_marked(tmp_path):
    inputs = {"x": [6], "to": ("int64", [2])}
    model = save_model(tmp_path, [node("Reshape", ["x", "to"], ["y"])], inputs, {"y": [None, None]})
    assert [spec.is_shape for spec in read_interface(model).inputs] == [False, True]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (b"ftrt\0\0\0\0", "TensorRT plan"),
        (b"PK\x03\x04", "export it to ONNX"),
        (gzip.compress(b"model"), "gzip"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\xff" * 100, "not ONNX"),
    ],
    ids=["empty", "lfs", "plan", "zip", "gzip", "html", "junk"],
)
@pytest.mark.parametrize("read", [model_files, read_interface])
def test_other_files_are_named_for_what_they_are(tmp_path, content, words, read):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(TunerError, match=words):
        read(tmp_path / "model.onnx")


def test_a_missing_model_and_a_folder_are_refused(tmp_path):
    with pytest.raises(TunerError, match="Check the path"):
        read_interface(tmp_path / "none.onnx")
    with pytest.raises(TunerError, match="not a regular file"):
        read_interface(tmp_path)


def test_a_model_cut_anywhere_is_refused(tmp_path):
    model = unary(tmp_path)
    edit(model, lambda proto: proto.opset_import.pop())
    whole = model.read_bytes()
    for length in range(len(whole)):
        model.write_bytes(whole[:length])
        with pytest.raises(TunerError):
            read_interface(model)


def test_damage_raises_only_our_error(tmp_path):
    model = with_weight_file(tmp_path)
    whole, chance, refused = model.read_bytes(), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        model.write_bytes(damaged)
        try:
            read_interface(model)
        except TunerError:
            refused += 1
    assert refused > 100


ROW = helper.make_tensor_type_proto(TensorProto.FLOAT, ["width"])
ROWS, TABLE = helper.make_sequence_type_proto(ROW), helper.make_map_type_proto(TensorProto.INT64, ROW)


def of_type(folder, kind):
    model = unary(folder)
    edit(model, lambda proto: [value.type.CopyFrom(kind) for value in (*proto.graph.input, *proto.graph.output)])
    return model


@pytest.mark.parametrize(
    ("kind", "dims", "layout"),
    [
        (ROWS, (None, "width"), "y.shapes"),
        (TABLE, (None,), "y.keys"),
        (helper.make_sequence_type_proto(TABLE), (None, None), "y.keys"),
        (helper.make_optional_type_proto(ROW), ("width",), None),
        (helper.make_optional_type_proto(ROWS), (None, "width"), "y.shapes"),
    ],
)
def test_sequences_maps_and_optional_values_are_declared_as_tensors(tmp_path, kind, dims, layout):
    interface = read_interface(of_type(tmp_path, kind))
    assert interface.inputs == (TensorSpec("x", "float32", dims),)
    assert interface.outputs == (TensorSpec("y", "float32", None), *[TensorSpec(layout, "object", ())] * bool(layout))


def test_a_map_survives_a_passage_through_onnx_ir(tmp_path):
    model = of_type(tmp_path, helper.make_sequence_type_proto(TABLE))
    write_model(onnx_ir.to_proto(onnx_ir.from_proto(read_model(model))), tmp_path, tmp_path / "again.onnx")
    before, after = onnx.load(model).graph, onnx.load(tmp_path / "again.onnx").graph
    assert [*after.input, *after.output] == [*before.input, *before.output]


@pytest.mark.parametrize("kind", [helper.make_sequence_type_proto(ROWS), helper.make_sparse_tensor_type_proto(1, [2])])
def test_other_types_are_refused(tmp_path, kind):
    with pytest.raises(TunerError, match=r"input 'x'.*cannot be tuned"):
        read_interface(of_type(tmp_path, kind))


def test_weight_files_follow_the_model(tmp_path):
    assert model_files(with_weight_file(tmp_path)) == [tmp_path / "model.onnx", tmp_path / "weights.bin"]


def test_weights_inside_a_subgraph_are_found(tmp_path):
    value = node("Constant", [], ["c"], value=numpy_helper.from_array(np.ones(4, np.float32), "c"))
    branch = helper.make_graph([value], "branch", [], [helper.make_tensor_value_info("c", TensorProto.FLOAT, [4])])
    choice = node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)
    options = {"save_as_external_data": True, "location": "deep.bin", "size_threshold": 0, "convert_attribute": True}
    model = save_model(tmp_path, [choice], {"x": ("bool", [])}, {"y": [4]}, **options)
    assert model_files(model)[1:] == [tmp_path / "deep.bin"]


@pytest.mark.parametrize(("content", "words"), [(None, "beside the model"), (b"1" * 63, "needs 64"), (LFS, "LFS")])
def test_a_bad_weight_file_is_refused(tmp_path, content, words):
    model = with_weight_file(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(TunerError, match=words):
        model_files(model)


@pytest.mark.parametrize("location", ["../weights.bin", "inner/../../weights.bin", "{}/weights.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    model = with_weight_file(tmp_path)
    set_entry(model, "location", location.format(tmp_path))
    with pytest.raises(TunerError, match="outside its own folder"):
        model_files(model)


def test_weights_beyond_two_gigabytes_are_not_read(tmp_path):
    model = with_weight_file(tmp_path)
    set_entry(model, "offset", str(3 << 30))
    with (tmp_path / "weights.bin").open("wb") as sparse:
        sparse.truncate((3 << 30) + 64)
    assert len(model_files(model)) == 2


def test_a_download_cache_of_links_works(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, file in enumerate(model_files(with_weight_file(blobs))):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(number)).name}")
    assert model_files(snapshot / "model.onnx") == [snapshot / "model.onnx", snapshot / "weights.bin"]
    assert prepare(snapshot / "model.onnx").plan.reference == "onnxruntime"
