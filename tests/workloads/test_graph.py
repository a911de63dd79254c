import numpy as np
import pytest

from tests.workloads.engines import error, plain_factory, route
from workloads import catalog, memory
from workloads.errors import WorkloadError
from workloads.graph.graph_file import read
from workloads.graph.layers import generate_inputs
from workloads.graph.layout import LAYOUT, plan
from workloads.graph.problem import LAYERS, GraphProblem
from workloads.graph.structure import Structure

both_workloads = pytest.mark.parametrize("name", LAYERS)


def problem_on(name, sources, targets, nodes):
    structure = Structure.from_edges(np.array(sources), np.array(targets), nodes, both_ways=False)
    return GraphProblem(structure, LAYERS[name], generate_inputs(LAYERS[name], nodes, 0))


def assert_layouts_match(problem, layouts, contracts=("reduce", "matmul"), within=1e-5):
    expected = problem.reference(problem.inputs)
    for layout in layouts:
        for contract in contracts:
            outputs = plain_factory(problem.graph(route(layout=layout, contract=contract)), 2)(problem.inputs)
            for layer in expected:
                assert error(outputs[layer], expected[layer]) <= within, (layout, contract, layer)
                assert not outputs[layer][problem.structure.degrees == 0].any()


def load(tmp_path, name="graph-attention", **arrays):
    np.savez(tmp_path / "graph.npz", **arrays)
    return catalog.get(name).problem(None, tmp_path / "graph.npz", 0)


def test_the_references_agree_with_dense_matrix_formulas():
    linked = np.random.default_rng(0).random((12, 12)) < 0.4
    linked[:, 0] = True
    targets, sources = np.nonzero(linked)
    attention, convolution = (problem_on(name, sources, targets, 12) for name in LAYERS)
    x = {key: array.astype(float) for key, array in {**attention.inputs, **convolution.inputs}.items()}

    def attend(scores, values):
        weights = np.exp(scores) * linked[:, :, None]
        return np.einsum("ijh,jhd->ihd", weights / weights.sum(1, keepdims=True), values)

    mixed = x["target"][:, None] + x["source"]
    expected = {
        "gatv2": attend(np.einsum("ijhd,hd->ijh", np.where(mixed > 0, mixed, mixed / 5), x["attention"]), x["source"]),
        "dot": attend(np.einsum("ihd,jhd->ijh", x["query"], x["key"]) / 4, x["value"]),
        "sum": linked @ x["features"],
        "mean": linked / linked.sum(1, keepdims=True) @ x["features"],
    }
    actual = attention.reference(attention.inputs) | convolution.reference(convolution.inputs)
    assert all(error(actual[layer], expected[layer]) < 1e-12 for layer in expected)


@both_workloads
def test_every_layout_on_cora(shared_data, name):
    problem = catalog.get(name).problem(None, shared_data / "graphs" / "cora.cites", 0)
    assert (problem.structure.nodes, problem.structure.edges) == (2708, 2 * 5278)
    assert_layouts_match(problem, LAYOUT.values)


@both_workloads
def test_tolokers_where_it_fits(shared_data, name):
    """The benchmark checks the slower layouts too."""
    problem = catalog.get(name).problem(None, shared_data / "graphs" / "tolokers_edges.npz", 0)
    assert (problem.structure.nodes, problem.structure.edges) == (11_758, 2 * 519_000)
    assert_layouts_match(problem, ["buckets", "online"], ["reduce"])
    with pytest.raises(WorkloadError, match=r"layout=padded does not fit.*layout=online"):
        problem.graph(route(layout="padded"))


@both_workloads
@pytest.mark.parametrize(
    "edges",
    [([0], [0], 1), ([0], [2], 4), ([*range(1, 301), 0], [*[0] * 300, 1], 303)],
    ids=["one-loop", "one-edge", "hub"],
)
def test_hubs_and_isolated_nodes(name, edges):
    assert_layouts_match(problem_on(name, *edges), LAYOUT.values)


def test_scores_too_large_to_exponentiate():
    problem = catalog.get("graph-attention").problem("small", None, 0)
    for name in ("attention", "query"):
        problem.inputs[name] *= 200
    assert_layouts_match(problem, LAYOUT.values, within=1e-4)


@pytest.mark.parametrize("scale", [1e31, 1e37])
def test_a_score_however_low_is_not_taken_for_padding(scale):
    degrees = [3, 4, 5, 7, *range(590, 602), *[3] * 600]
    sources = [source for degree in degrees for source in range(degree)]
    problem = problem_on("graph-attention", sources, np.repeat(np.arange(len(degrees)), degrees), len(degrees))
    # Every score is the same, so padding that counts at all shifts the mean.
    for name, fill in {"query": -scale, "key": 1, "target": -scale, "attention": 1}.items():
        problem.inputs[name][:] = fill
    assert_layouts_match(problem, LAYOUT.values)


@both_workloads
def test_online_steps_take_short_rows_whole_and_long_ones_in_pieces(name):
    degrees = [*range(391, 400), *[5, 6, 7] * 133]
    sources = [source for degree in degrees for source in range(degree)]
    problem = problem_on(name, sources, np.repeat(np.arange(len(degrees)), degrees), len(degrees))
    groups = plan(problem.structure, route(layout="online"), 128, 1)
    assert {group.whole_rows for group in groups if group.steps > 1} == {True, False}
    assert_layouts_match(problem, ["online"])


def test_the_online_form_fits_where_the_edge_list_does_not(monkeypatch):
    everyone = np.arange(300)
    problem = problem_on("graph-attention", np.tile(everyone, 300), np.repeat(everyone, 300), 300)
    monkeypatch.setattr(memory, "installed_bytes", lambda: 2**25)
    with pytest.raises(WorkloadError, match="layout=edges needs about"):
        problem.graph(route(layout="edges"))
    assert_layouts_match(problem, ["online"])


def test_a_text_file_is_undirected_and_keeps_its_ids(tmp_path):
    (tmp_path / "edges.csv").write_bytes(
        b"\xef\xbb\xbf# a comment\r\nsource,target\r\n70,5\r\n5,70\r\n9.000000000000000000e+02\t5.0\r\n"
    )
    file = read(tmp_path / "edges.csv", ("sum",))
    assert file.labels.tolist() == [5, 70, 900]
    assert [file.structure.neighbours(node).tolist() for node in range(3)] == [[1, 2], [0], [0]]


def test_edge_index_is_directed_and_brings_its_own_features(tmp_path):
    problem = load(tmp_path, "graph-conv", edge_index=[[0, 1], [2, 2]], features=[[1], [3], [5], [7]])
    outputs = plain_factory(problem.graph({}))(problem.inputs)
    assert (outputs["sum"].ravel().tolist(), outputs["mean"].ravel().tolist()) == ([0, 0, 4, 0], [0, 0, 2, 0])


def test_a_file_with_one_layers_inputs_tunes_that_layer(tmp_path):
    problem = load(
        tmp_path, edges=[[0, 1], [1, 2]], **{k: np.arange(3.0).reshape(3, 1, 1) for k in ("query", "key", "value")}
    )
    assert problem.layers == ("dot",)
    assert_layouts_match(problem, LAYOUT.values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no edges"),
        ("1 2\n3\n", "line 2"),
        ("1 2\n3 4 0.5\n", "line 2"),
        ("1 -2", "line 1"),
        ("1 2.5", "line 1"),
        ("1;2.000", "line 1"),
        ("1,2\n#DIV/0!,3", "line 2"),
        ("1 2\na b", "line 2"),
    ],
)
def test_a_malformed_edge_list_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "edges").write_text(text)
    with pytest.raises(WorkloadError, match=message):
        read(tmp_path / "edges", ("sum",))


ONES = np.ones((2, 1, 4))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"links": [[0, 1]]}, "'edges': it is missing.*'links'"),
        ({"edges": [[0, 1, 2]]}, r"'edges': its shape is \[1, 3\]"),
        ({"edges": np.zeros((0, 2))}, "'edges'.*not empty"),
        ({"edges": [[0, -1]]}, r"'edges': entry \[0, 1\] is -1"),
        ({"edges": [[0.5, 1]]}, r"'edges': entry \[0, 0\] is 0.5"),
        ({"edges": [[0, 2**31 - 2]]}, "without gaps"),
        ({"edges": np.array([[0, None]])}, "'edges': its type is object"),
        ({"edges": [["a", "b"]]}, "'edges': its type is"),
        ({"edges": [[0, 1]], "edge_index": [[0], [1]]}, "only one"),
        ({"edge_index": [[0], [3]], "num_nodes": 3}, "'edge_index'.*only 3 nodes"),
        ({"edges": [[0, 1]], "query": ONES, "key": ONES}, "'value': it is missing"),
        ({"edges": [[0, 1]], "query": ONES, "key": ONES[..., :2], "value": ONES}, r"'key': its shape is \[2, 1, 2\]"),
        ({"edges": [[0, 1]], "query": ONES * 1e39, "key": ONES, "value": ONES}, "'query'.*float32"),
    ],
)
def test_a_malformed_archive_is_refused_with_its_array(tmp_path, monkeypatch, arrays, message):
    monkeypatch.setattr(memory, "installed_bytes", lambda: 2**34)
    with pytest.raises(WorkloadError, match=message):
        load(tmp_path, **arrays)
