import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto

from tests.tuner.backends.ort import models
from tuner.backends.ort import cpu, metadata
from tuner.backends.ort.usage import snippet
from tuner.backends.reference import reference_runner
from tuner.core.errors import BuildError, EngineError, TunerError
from tuner.core.tensors import Interface
from tuner.graph import onnx_files

NO_INTERFACE = Interface((), ())
EVERY_RUN_KNOB = {
    "-ort:threads": "2",
    "-ort:parallel_branches": "on",
    "-ort:dynamic_block_base": "4",
    "-ort:spinning": "off",
    "-ort:prepacking": "off",
    "-ort:memory_pattern": "off",
    "-ort:memory_arena": "off",
}


@pytest.mark.parametrize("make", [models.chain, models.transformer, models.residual])
def test_the_default_route_is_a_default_session(make, backend, build, tmp_path, capfd):
    model = make(tmp_path / "m.onnx")
    (sample,) = models.samples(model, 1)
    engine = build(model).engine
    outputs = backend.load(engine).run(sample)
    assert capfd.readouterr() == ("", "")
    (expected,) = ort.InferenceSession(model).run(None, sample)
    np.testing.assert_array_equal(outputs["y"], expected)
    np.testing.assert_array_equal(backend.load(model).run(sample)["y"], expected)
    np.testing.assert_array_equal(ort.InferenceSession(engine).run(None, sample)[0], expected)


def test_a_plain_session_sees_the_route_and_options(build, tmp_path):
    engine = build(models.chain(tmp_path / "m.onnx"), {"-ort:threads": "1", "-precision:a": "keep"}).engine
    entries = ort.InferenceSession(engine).get_modelmeta().custom_metadata_map
    assert entries["tuner.route"] == "-ort:threads=1 -precision:a=keep"
    assert json.loads(entries["tuner.options"]) == {
        "graph_optimization_level": "ORT_ENABLE_ALL",
        "intra_op_num_threads": 1,
    }


def test_tuning_an_engine_again_replaces_our_metadata_and_keeps_the_users(build, tmp_path):
    model = models.chain(tmp_path / "m.onnx")
    metadata.append(model, {"author": "é"})
    again = build(build(model, {"-ort:threads": "1"}).engine).engine
    entries = [(entry.key, entry.value) for entry in onnx.load(again).metadata_props]
    assert len(entries) == len(dict(entries))
    assert dict(entries).items() >= {("author", "é"), ("tuner.route", "")}


def test_identity_covers_the_graph_weights_and_options_but_not_the_route(build, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    default = build(model).identity
    assert build(model, {"-ort:optimizer:NchwcTransformer": "off", "-ort:threads": "auto"}).identity == default
    changed = onnx.load(model)
    changed.graph.initializer[0].raw_data = changed.graph.initializer[2].raw_data
    onnx.save(changed, tmp_path / "other.onnx")
    others = [build(tmp_path / "other.onnx"), build(model, {"-ort:level": "none"})]
    others += [build(model, {name: value}) for name, value in EVERY_RUN_KNOB.items()]
    assert len({default, *(built.identity for built in others)}) == len(others) + 1


@pytest.mark.parametrize(
    ("route", "idle"),
    [
        ({"-ort:level": "none"}, {"-ort:optimizer:BiasGeluFusion": "off", "-ort:gelu_approximation": "on"}),
        ({"-ort:threads": "1"}, {"-ort:dynamic_block_base": "4", "-ort:spinning": "off"}),
        ({"-ort:parallel_branches": "on"}, {"-ort:memory_pattern": "off"}),
        ({}, {"-ort:optimizer:ConstantSharing": "off"}),
    ],
)
def test_changes_that_others_leave_nothing_to_do_keep_the_identity(route, idle, build, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    assert build(model, route | idle).identity == build(model, route).identity


def test_identity_is_blind_to_inner_names_but_not_to_wiring_or_repeated_work(build, tmp_path):
    def identity(prefix, order=1, repeat=False):
        net = models.Net(prefix)
        first = net.node("Relu", "x", name=prefix)
        pair = net.node("Tanh", first), net.node("Exp", net.node("Relu", "x") if repeat else first)
        net.node("Sub", *pair[::order], output="y")
        return build(net.save(tmp_path / "m.onnx", {"x": [2]}, {"y": [2]}), {"-ort:level": "none"}).identity

    assert identity("a") == identity("b")
    assert len({identity("a"), identity("a", order=-1), identity("a", repeat=True)}) == 3


@pytest.mark.parametrize("route", [{}, {"-ort:fusions": "on"}])
@pytest.mark.parametrize("linked", ["the file", "its folder", "the model too"])
def test_weights_behind_a_link_are_followed(linked, route, backend, build, new_folder):
    folder, blobs = new_folder(), new_folder()
    (folder / "data").mkdir()
    model = models.transformer(folder / "m.onnx", **models.EXTERNAL | {"location": "data/weights"})
    (sample,) = models.samples(model, 1)
    expected, knobs = backend.load(model).run(sample)["y"], list(backend.knobs([model]).knobs)
    links = {"the file": ["data/weights"], "its folder": ["data"], "the model too": ["data/weights", "m.onnx"]}
    for name in links[linked]:
        (folder / name).symlink_to((folder / name).rename(new_folder() / "blob" if name == "m.onnx" else blobs / "1"))
    backend.inspect(model, NO_INTERFACE)
    assert list(backend.knobs([model]).knobs) == knobs
    np.testing.assert_allclose(reference_runner(model)(sample)["y"], expected, atol=1e-5)
    engine = build(model, route).engine
    shutil.rmtree(blobs)
    np.testing.assert_allclose(backend.load(engine).run(sample)["y"], expected, atol=1e-5)


def test_loading_optimises_only_as_far_as_the_route_says(backend, build, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    (sample,) = models.samples(model, 1)
    engine = build(model, {"-ort:level": "none"}).engine
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (unoptimised,) = ort.InferenceSession(model, options).run(None, sample)
    assert not np.array_equal(backend.load(model).run(sample)["y"], unoptimised)
    np.testing.assert_array_equal(backend.load(engine).run(sample)["y"], unoptimised)


@pytest.mark.parametrize("route", [{}, EVERY_RUN_KNOB | {"-ort:level": "basic"}])
def test_the_snippet_opens_the_engine_as_we_do(route, backend, build, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    (sample,) = models.samples(model, 1)
    engine = shutil.copy(build(model, route).engine, tmp_path / 'it\'s "é" \\n\n.onnx')
    scope = {}
    exec(snippet(str(engine), route), scope)
    np.testing.assert_array_equal(scope["session"].run(None, sample)[0], backend.load(engine).run(sample)["y"])
    options = scope["session"].get_session_options()
    assert options.graph_optimization_level.name == ("ORT_ENABLE_BASIC" if route else "ORT_ENABLE_ALL")
    assert (options.intra_op_num_threads, options.enable_cpu_mem_arena) == ((2, False) if route else (0, True))
    assert not route or options.get_session_config_entry("session.disable_prepacking") == "1"


@pytest.mark.parametrize("limit", [onnx_files.ONE_FILE_LIMIT, 1000])
def test_an_engine_needs_none_of_the_models_weight_files(limit, backend, build, new_folder, monkeypatch):
    monkeypatch.setattr(onnx_files, "ONE_FILE_LIMIT", limit)
    model = models.chain(new_folder() / "m.onnx", **models.EXTERNAL)
    (sample,) = models.samples(model, 1)
    expected = backend.load(model).run(sample)["y"]
    built, again = build(model), build(model)
    (model.parent / "weights.data").write_bytes(bytes(4 * 64 * 64 * 4))
    other = build(model)
    shutil.rmtree(model.parent)
    np.testing.assert_array_equal(backend.load(built.engine).run(sample)["y"], expected)
    assert built.identity == again.identity != other.identity
    names = [{path.name for path in each.engine.parent.iterdir()} - {"engine.onnx"} for each in (built, again, other)]
    if limit == 1000:
        assert len(names[0]) == 1 and names[0] == names[1] != names[2]
    else:
        assert not any(names)


def test_weights_of_a_models_own_functions_are_carried_too(backend, build, new_folder):
    inner, outer = models.Net(), models.Net()
    weight = np.eye(64, dtype=np.float32) * 2
    inner.node("MatMul", "a", inner.node("Constant", value=onnx.numpy_helper.from_array(weight, "w")), output="b")
    outer.node("Double", "x", output="y", domain="own")
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("own", 1)]
    function = onnx.helper.make_function("own", "Double", ["a"], ["b"], inner.nodes, opsets[:1])
    graph = outer.graph({"x": [1, 64]}, {"y": [1, 64]})
    parsed = onnx.helper.make_model(graph, ir_version=9, opset_imports=opsets, functions=[function])
    model = new_folder() / "m.onnx"
    onnx.save(parsed, model, convert_attribute=True, **models.EXTERNAL)
    assert (model.parent / "weights.data").stat().st_size == weight.nbytes
    engine = build(model).engine
    shutil.rmtree(model.parent)
    assert b"weights.data" not in engine.read_bytes()
    assert (backend.load(engine).run({"x": np.ones((1, 64), np.float32)})["y"] == 2).all()


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_ir_3_models_whose_weights_are_inputs(name, backend, build):
    engine = build(models.LIGHT / f"light_{name}.onnx").engine
    (given,) = ort.InferenceSession(engine).get_inputs()
    (output,) = backend.load(engine).run({given.name: np.ones(given.shape, np.float32)}).values()
    assert output.size == 1000


@pytest.mark.parametrize("options", ['{"optimized_model_filepath": "x"}', "[]", "{", '{"enable_mem_pattern": []}'])
def test_unknown_stored_options_are_refused(options, backend, tmp_path):
    model = models.chain(tmp_path / "m.onnx")
    metadata.append(model, {"tuner.options": options})
    with pytest.raises(EngineError):
        backend.load(model)


@pytest.mark.parametrize("data", [b"", b"hello world", b"\x08\x08\x3a" + b"\xff" * 9 + b"\x01", None])
def test_a_broken_file_gives_one_line(data, backend, build, tmp_path, capfd):
    model = tmp_path / "m.onnx"
    if data is not None:
        model.write_bytes(data)
    steps = {EngineError: backend.load, BuildError: build, TunerError: lambda m: backend.inspect(m, NO_INTERFACE)}
    for kind, step in steps.items():
        with pytest.raises(kind) as caught:
            step(model)
        assert caught.type is kind
        assert not any(noise in str(caught.value) for noise in ("\n", ".cc:", "onnxruntime::"))
    assert capfd.readouterr() == ("", "")


def test_inspect_sees_reduced_precision(backend, tmp_path):
    net = models.Net()
    net.node("Cast", net.node("Cast", "x", to=TensorProto.FLOAT16), to=TensorProto.FLOAT, output="y")
    half = net.save(tmp_path / "half.onnx", {"x": [2]}, {"y": [2]})
    assert backend.inspect(half, NO_INTERFACE).reduced_precision
    assert not backend.inspect(models.chain(tmp_path / "m.onnx"), NO_INTERFACE).reduced_precision


def test_the_platform_names_the_cpu_and_the_variables_that_matter(backend, monkeypatch):
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "1")
    platform = backend.describe()
    assert (platform.backend, platform.version) == ("onnxruntime", ort.__version__)
    assert f"({cpu.core_count()} core" in platform.device
    assert platform.environment == {"ORT_INTRA_OP_NUM_THREADS": "1"}


def test_the_snippet_needs_nothing_heavy():
    code = "import sys, tuner.backends.ort.usage; assert not {'numpy', 'onnx', 'onnxruntime'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_engine_opens_beside_a_users_own_routes_module(build, tmp_path):
    engine = build(models.chain(tmp_path / "m.onnx")).engine
    (tmp_path / "routes.py").write_text("MINE = True")
    code = "import routes, sys, tuner; tuner.load_engine(sys.argv[1]); assert sys.modules['routes'].MINE"
    subprocess.run([sys.executable, "-c", code, engine], cwd=tmp_path, check=True)
