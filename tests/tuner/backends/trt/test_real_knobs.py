"""What the probes, the stand-in and the inspector's parser assume, held against the real compiler in TensorRT-RTX."""

import ctypes

import pytest

from tests.tuner.backends.ort.models import parsed
from tests.tuner.backends.trt import networks
from tests.tuner.backends.trt.real_compiler import compile_model
from tuner.backends.trt import inspector, probe_models
from tuner.backends.trt.assumptions import STRUCTURAL_ROUTE
from tuner.backends.trt.cache_probe import CODE_KNOBS
from tuner.backends.trt.library import IGNORED_OPTION
from tuner.backends.trt.network import given_names
from tuner.backends.trt.output_watcher import complains
from tuner.graph.ir_model import open_graph

pytestmark = pytest.mark.usefixtures("real_compiler")


def as_text(route):
    return " ".join(f"{name}={value}" for name, value in route.items())


@pytest.fixture
def dense(tmp_path):
    return probe_models.dense(tmp_path, rows=8, layers=1).path


def test_the_parser_finds_each_layers_kind_tactic_and_nodes(dense):
    layers = compile_model(dense).layers
    product, rest = inspector.timed_layers(layers, [], profiles=1)
    assert (product.kind, product.nodes) == ("gemm", ("probe_p0",))
    assert (rest.kind, set(rest.nodes)) == ("kgen", {"probe_s0", "probe_t0", "probe_h1"})
    assert inspector.generated_kernels(layers) == [rest.tactic] and rest.tactic.startswith("__myl_")
    assert list(inspector.chosen_tactics(layers)) == [("gemm", "probe_p0")]


def test_a_tactic_that_is_yet_to_be_chosen_vouches_for_no_engine(dense):
    product, generated = compile_model(dense).layers
    assert inspector.kernels([product, generated]) is None and inspector.kernels([generated])


def test_nodes_with_no_name_are_found_under_the_parsers_names(tmp_path):
    model = parsed(tmp_path / "m.onnx", "g (float[8,8] x) => (float[8,8] y) { a = Relu(x)  y = MatMul(a, x) }")
    listed = [node for layer in compile_model(model).layers for node in inspector.nodes_of(layer)]
    assert [given_names(model)[node] for node in listed] == [node.name for node in open_graph(model).graph]


def test_the_doctors_route_splits_a_softmax(dense):
    counts = []
    for knobs in ("", as_text(STRUCTURAL_ROUTE)):
        layers = compile_model(dense, knobs=knobs).layers
        counts.append(sum(probe_models.SOFTMAX_NODE in inspector.nodes_of(layer) for layer in layers))
    assert counts == [1, 4]


def test_the_cache_probes_model_has_tactics_to_choose_and_code_that_its_knobs_change(tmp_path):
    model = probe_models.choices(tmp_path)
    default = compile_model(model)
    assert sorted(kind for kind, *_ in inspector.chosen_tactics(default.layers)) == ["correlation", "gemm", "gemm"]
    renamed, lengthened = (compile_model(model, knobs=f"{name}={value}") for name, value in CODE_KNOBS.items())
    assert inspector.generated_kernels(renamed.layers) != inspector.generated_kernels(default.layers)
    assert lengthened.layers == default.layers and lengthened.plan_bytes != default.plan_bytes


def test_a_knob_can_change_the_code_and_leave_the_listing_and_the_size(tmp_path):
    model = networks.encoder(tmp_path / "m.onnx", length=32)
    half = networks.converted(model, ["fp16"], networks.samples(model))
    default, changed = (compile_model(half, knobs=knobs) for knobs in ("", "-mha_fusion:v2:bmm2_acc=2"))
    assert (default.layers, default.plan_bytes) == (changed.layers, changed.plan_bytes)
    assert default.plan_hash != changed.plan_hash


def test_the_complaint_about_a_bad_value_is_the_one_that_we_watch_for(dense, capfd):
    compile_model(dense, knobs="-copy_ppg=maybe")
    ctypes.CDLL(None).fflush(None)
    line = capfd.readouterr().out.splitlines()[0]
    assert complains(line, IGNORED_OPTION, frozenset())
    assert not complains(line, IGNORED_OPTION, frozenset({"-copy_ppg=maybe"}))
