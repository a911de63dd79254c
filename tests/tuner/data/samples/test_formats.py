import io
import json
import random
import zipfile

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json

from tests.tuner.data.samples.cases import (
    TYPES,
    node,
    prepare,
    ramp,
    refusal,
    save_model,
    save_samples,
    two_outputs,
    unary,
)
from tuner.core.errors import TunerError
from tuner.data.elements import dtype_named
from tuner.data.samples import formats
from tuner.data.samples.sources import sample_files

ODD_NAMES = ["onnx::Conv_1", "/model/a/../in:0", "a,b [0]", "入力 é", "x*", "it's", "x.npy", "lst", "values", "n" * 300]


def for_numpy(array):
    return array.astype(str) if array.dtype == object else array


def write_raw(path, name, array):
    path.with_suffix(".bin").write_bytes(numpy_helper.from_array(array).raw_data)
    return {name: f"{path}.bin"}


def write_npy(path, name, array):
    np.save(path, for_numpy(array))
    return {name: f"{path}.npy"}


def write_pb(path, name, array):
    path.with_suffix(".pb").write_bytes(numpy_helper.from_array(array, name).SerializeToString())
    return f"{path}.pb"


def write_npz(path, name, array):
    np.savez_compressed(path, **{name: for_numpy(array)})
    return f"{path}.npz"


def write_json(path, name, array):
    save_json([{name: for_numpy(array)}], f"{path}.json")
    return f"{path}.json"


def write_folder(path, name, array):
    save_samples(path, [for_numpy(array)], name)
    return str(path)


def write_data_set(path, name, array):
    (path / "test_data_set_0").mkdir(parents=True)
    write_pb(path / "test_data_set_0" / f"{path.name}_0", name, array)
    return str(path)


WRITERS = [write_raw, write_npy, write_pb, write_npz, write_json, write_folder, write_data_set]


def assert_read_back(folder, write, name, array):
    """As an input and as a reference."""
    folder.mkdir()
    declared = (array.dtype.name, list(array.shape))
    step = node("Plugin", [name], [f"{name}!"], domain="plugins")
    model = save_model(folder, [step], {name: declared}, {f"{name}!": declared})
    files = write(folder / "input", name, array), write(folder / "output", f"{name}!", array)
    prepared = prepare(model, loadInputs=files[0], loadRefOutputs=files[1])
    for found in (prepared.inputs()[name], prepared.references()[f"{name}!"]):
        assert (found.dtype, found.shape, found.tolist()) == (array.dtype, array.shape, array.tolist()), write
    assert prepared.plan.reference == "files"


@pytest.mark.parametrize("dtype", TYPES)
def test_every_format_holds_every_type(tmp_path, dtype):
    values = [["é", "", "a b"]] if dtype == "object" else [[1, 0 if dtype == "bool" else 2, 4]]
    for write in WRITERS[dtype == "object" :]:
        assert_read_back(tmp_path / write.__name__, write, "x", np.array(values).astype(dtype_named(dtype)))


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_holds_odd_names_scalars_and_empty_tensors(tmp_path, write):
    cases = [(name, ramp(2)) for name in ODD_NAMES] + [("x", np.array(3, np.float32)), ("x", ramp(2, 0))]
    for index, case in enumerate(cases):
        assert_read_back(tmp_path / str(index), write, *case)


@pytest.mark.parametrize("flag", ["onnx::Conv_1:x.bin", "'onnx::Conv_1':x.bin", "onnx*:'a:b.bin'", "x.bin"])
def test_raw_files_for_names_with_colons(tmp_path, flag):
    for name in ("x.bin", "a:b.bin"):
        ramp(2, 4).tofile(tmp_path / name)
    prepared = prepare(unary(tmp_path, name="onnx::Conv_1"), loadInputs=flag, shapes="onnx::Conv_1:2x4")
    assert np.array_equal(prepared.inputs()["onnx::Conv_1"], ramp(2, 4))


def test_a_raw_file_must_have_the_exact_size(tmp_path):
    (tmp_path / "x.bin").write_bytes(bytes(15))
    message = refusal(unary(tmp_path, [1, 4]), loadInputs="x:x.bin")
    assert "has 15 bytes, but the input 'x' is 1x4 float32, which takes 16" in message


@pytest.mark.parametrize("dims", [[1, 4], ["batch", 4]])
def test_a_file_of_twice_the_size_is_refused_as_float64(tmp_path, dims):
    ramp(1, 4).tofile(tmp_path / "single.bin")
    ramp(1, 4).astype(np.float64).tofile(tmp_path / "double.bin")
    model = unary(tmp_path, dims)
    assert "float64" in refusal(model, loadInputs="x:double.bin")
    assert "float64" in refusal(model, loadInputs="x:single.bin", loadRefOutputs="y:double.bin")


@pytest.mark.parametrize("array", [ramp(2, 4), ramp(2, 4).astype(">f4"), np.asfortranarray(ramp(2, 4))])
def test_an_npy_file_is_read_through_its_header_whatever_its_name(tmp_path, array):
    with (tmp_path / "x.bin").open("wb") as file:
        np.save(file, array)
    assert np.array_equal(prepare(unary(tmp_path), loadInputs="x:x.bin").inputs()["x"], ramp(2, 4))


def test_a_raw_file_takes_its_shape_from_the_files_beside_it(tmp_path):
    np.save(tmp_path / "a.npy", ramp(3, 4))
    ramp(3, 4).tofile(tmp_path / "b.bin")
    assert prepare(two_outputs(tmp_path), loadInputs="a:a.npy,b:b.bin").shapes == ["a:3x4,b:3x4"]


@pytest.mark.parametrize(
    ("dtype", "array", "is_converted"),
    [
        ("int64", np.array([1, 2], np.int32), True),
        ("bool", np.array([1, 0]), True),
        ("bfloat16", ramp(2), True),
        ("int4", np.array([-8, 7]), True),
        ("float32", np.array([1.0, 2.0]), False),
        ("float32", np.array([1, 2], np.uint8), False),
        ("int64", ramp(2), False),
        ("bfloat16", np.array([1, 2], np.uint16), False),
    ],
)
def test_another_type_is_converted_only_where_that_hides_nothing(tmp_path, dtype, array, is_converted):
    np.save(tmp_path / "x.npy", array)
    model = unary(tmp_path, [2], "Plugin", dtype=dtype)
    if is_converted:
        prepared = prepare(model, loadInputs="x.npy")
        assert (prepared.inputs()["x"].dtype.name, prepared.inputs()["x"].tolist()) == (dtype, array.tolist())
        assert f"converted from {array.dtype}" in prepared.notes
    else:
        assert f"holds {array.dtype} for the input 'x', which is {dtype}" in refusal(model, loadInputs="x.npy")


@pytest.mark.parametrize(
    ("dtype", "value"), [("int32", 2**40), ("uint64", -1), ("bool", 2), ("int4", 8), ("float8_e4m3fn", 1e3)]
)
def test_values_that_do_not_fit_the_type_are_refused(tmp_path, dtype, value):
    np.save(tmp_path / "x.npy", [value])
    assert "cannot take" in refusal(unary(tmp_path, [1], "Plugin", dtype=dtype), loadInputs="x.npy")


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"a": ramp(1, 4)}, "lacks 'b'"),
        ({"a": ramp(1, 4), "B": ramp(1, 4)}, "Did you mean b?"),
        ({"a": ramp(1, 4), "b": ramp(4)}, "the shape 4, but the model takes [batch, 4]"),
        ({"a": ramp(1, 4), "b": np.array([{}], object)}, "pickled"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(tmp_path, tensors, words):
    np.savez(tmp_path / "in.npz", **tensors)
    assert words in refusal(two_outputs(tmp_path), loadInputs="in.npz")


def test_extra_tensors_beside_a_whole_sample_are_noted(tmp_path):
    np.savez(tmp_path / "in.npz", x=ramp(1, 4), label=3)
    prepared = prepare(unary(tmp_path), loadInputs="in.npz")
    assert list(prepared.inputs()) == ["x"]
    assert "also holds 'label'" in prepared.notes


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.npy", bytes(16), "no NumPy header"),
        ("x.npz", b"", "not a whole .npz"),
        ("x.npz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("x.pb", b"", "not an ONNX TensorProto"),
        ("x.pb", TensorProto(data_type=1, dims=[2**40]).SerializeToString(), "limit of 4 GiB"),
        ("x.json", b"[{", "line 1"),
        ("x.json", b"[]", "no iterations"),
        ("x.json", json.dumps([{"x": [[1, 2, 3, 4]]}]).encode(), "save_json"),
        ("x.json", json.dumps([{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]).encode(), "never loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    assert words in refusal(unary(tmp_path), loadInputs=name)


def test_a_header_past_the_limit_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 4)})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert "limit of 4 GiB" in refusal(unary(tmp_path), loadInputs="x.npz")


@pytest.mark.parametrize(
    ("tensors", "flags", "words"),
    [
        ({"p": ramp(1, 4), "q": ramp(1, 4)}, {}, "not an input"),
        ({"a": ramp(1, 4)}, {}, "lacks 'b'"),
        ({"a": ramp(1, 4), "b": ramp(1, 5)}, {}, "the shape 1x5"),
        ({"a": ramp(1, 4), "b": np.ones((1, 4))}, {}, "holds float64"),
        ({"a": ramp(9, 4), "b": ramp(9, 4)}, {"maxShapes": "a:8x4"}, "outside --maxShapes a:8x4"),
    ],
)
def test_a_sample_is_refused_from_its_headers(tmp_path, monkeypatch, tensors, flags, words):
    monkeypatch.setattr(formats, "_read_array", lambda *_: pytest.fail("a tensor was inflated"))
    np.savez_compressed(tmp_path / "in.npz", **tensors)
    assert words in refusal(two_outputs(tmp_path), loadInputs="in.npz", **flags)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize("kind", ["npy", "npz", "pb", "json"])
def test_damaged_files_raise_only_our_error(tmp_path, kind):
    globals()[f"write_{kind}"](tmp_path / "x", "x", ramp(2, 4))
    readers = {
        "npy": lambda path: formats.open_npy(path).read(),
        "npz": lambda path: [tensor.read() for tensor in formats.open_npz(path).values()],
    }
    path, read = tmp_path / f"x.{kind}", readers.get(kind) or getattr(formats, f"read_{kind}")
    whole, chance = path.read_bytes(), random.Random(0)
    for length in range(0, len(whole) - 1, 3):
        path.write_bytes(whole[:length])
        with pytest.raises(TunerError):
            list(read(path))
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            list(read(path))
        except TunerError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_polygraphy_inputs_and_results_pair_up(tmp_path, encoding):
    save_json([{"x": ramp(size, 4)} for size in (1, 2)], str(tmp_path / "in.json"))
    (tmp_path / "in.json").write_text((tmp_path / "in.json").read_text(), encoding, newline="\r\n")
    results = RunResults()
    for runner, sign in (("trt-runner-N0", 1), ("onnxrt-runner-N0", -1)):
        results.append((runner, [IterationResult({"y": sign * ramp(size, 4)}, 0.1, runner) for size in (1, 2)]))
    results.save(str(tmp_path / "out.json"))
    prepared = prepare(unary(tmp_path), loadInputs="in.json", loadRefOutputs="out.json")
    assert (prepared.shapes, prepared.plan.reference) == (["x:1x4", "x:2x4"], "files")
    assert prepared.check().overall.losses["y"]["lInf"] == 0


def test_a_folder_is_read_in_natural_order_without_its_clutter(tmp_path):
    save_samples(tmp_path / "in", [ramp(size + 1, 4) for size in range(11)])
    for clutter in ("._sample0.npz", "README.md", "labels.json"):
        (tmp_path / "in" / clutter).write_text("x")
    assert [file.name for file in sample_files(tmp_path / "in")] == [f"sample{index}.npz" for index in range(11)]
    assert prepare(unary(tmp_path), loadInputs="in").shapes == [f"x:{size + 1}x4" for size in range(11)]


def test_a_data_set_brings_its_references_and_may_leave_names_out(tmp_path):
    folder = tmp_path / "zoo" / "test_data_set_0"
    folder.mkdir(parents=True)
    tensors = {"input_0": ramp(1, 4) * 3, "input_1": ramp(1, 4), "output_0": ramp(1, 4) * 4, "output_1": ramp(1, 4) * 2}
    for file, array in tensors.items():
        write_pb(folder / file, "", array)
    assert [file.stem for file in sample_files(tmp_path / "zoo")] == list(tensors)
    for path in (folder, folder.parent):
        prepared = prepare(two_outputs(tmp_path), loadInputs=path)
        assert prepared.plan.reference == "files"
        assert [losses["lInf"] for losses in prepared.check().overall.losses.values()] == [0, 0]


def test_paths_that_hold_no_sample_are_refused(tmp_path):
    model = two_outputs(tmp_path)
    (tmp_path / "empty").mkdir()
    np.save(tmp_path / "a.npy", ramp(1, 4))
    assert "holds no samples" in refusal(model, loadInputs="empty")
    assert "does not exist" in refusal(model, loadInputs="a:none.bin")
    assert "does not say which input" in refusal(model, loadInputs="a.npy")
    assert "Its inputs are: 'a', 'b'" in refusal(model, loadInputs="c:a.npy")
