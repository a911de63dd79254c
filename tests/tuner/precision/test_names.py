"""A region's name says what it holds, and it still answers to its shape."""

import pytest

from routes.errors import RouteError
from routes.expression import literal_names, parse
from routes.knobs import Knobs
from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import listed, listing
from tuner.precision.region import with_named

WIDTH = 16
VOCABULARY = 4096


def decoder(path, names):
    """Four layers, each with a product that widens and one that narrows, and then a head."""
    net = models.Net()
    value = "x"
    for _ in range(4):
        for shape in ((WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)):
            value = net.node("Relu", net.node("MatMul", value, net.constant(net.random.normal(size=shape))))
    net.node("MatMul", value, net.constant(net.random.normal(size=(WIDTH, VOCABULARY))), output="y")
    products = [node for node in net.nodes if node.op_type == "MatMul"]
    for node, name in zip(products, names, strict=True):
        node.name = name
    return net.save(path, {"x": [1, WIDTH]}, {"y": [1, VOCABULARY]})


def roles(model):
    return {name.split(":")[1] for name in listed(model)}


@pytest.fixture
def traced(tmp_path):
    """As PyTorch's tracer names modules that it meets again, with a head that has no path."""
    names = [f"/mlp/{part}{copy}/MatMul" for copy in ("", "_1", "_2", "_3") for part in ("c_fc", "c_proj")]
    return decoder(tmp_path / "m.onnx", [*names, "MatMul_9"])


def route(model, expression):
    regions = listing(model).regions.values()
    knobs = with_named(Knobs(region.knob for region in regions if region.is_listed), regions, literal_names(expression))
    return dict(parse(expression, Knobs.from_json(knobs.to_json())).baseline)


def test_a_head_and_numbered_copies_of_a_module_are_named_for_what_they_are(traced):
    assert roles(traced) == {"c_fc", "c_proj", "head"}


def test_a_branch_that_lost_its_paths_takes_the_names_of_the_other(tmp_path):
    named = [f"/layers.{layer}/{part}/MatMul" for layer in (0, 1) for part in ("up", "down")]
    model = decoder(tmp_path / "m.onnx", [*named, *(f"MatMul_{number}" for number in range(5))])
    assert roles(model) == {"up", "down", "head"}


def test_a_path_of_its_own_names_a_head(tmp_path):
    model = decoder(tmp_path / "m.onnx", [*(f"MatMul_{number}" for number in range(8)), "/lm_head/MatMul"])
    assert roles(model) == {"matmul_16x64", "matmul_64x16", "lm_head"}


@pytest.mark.parametrize(
    ("by_shape", "by_name"),
    [
        ("-precision:matmul_16x4096=w4", "-precision:head=w4"),
        ("-precision:MATMUL_16x4096=w4", "-precision:head=w4"),
        ("-precision:matmul_16x64:3=int8", "-precision:c_fc:3=int8"),
        ("-precision:matmul_64x16.*=w8", "-precision:c_proj.*=w8"),
        ("-precision:.*=int8 -precision:matmul_16x4096=keep", "-precision:.*=int8 -precision:head=keep"),
    ],
)
def test_a_name_or_pattern_by_shape_gives_the_same_route(traced, by_shape, by_name):
    assert route(traced, by_shape) == route(traced, by_name) != {}


def test_both_names_of_one_region_count_as_naming_it_twice(traced):
    with pytest.raises(RouteError, match="named twice"):
        route(traced, "-precision:head=w4 -precision:matmul_16x4096=w8")
