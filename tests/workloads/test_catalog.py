"""What the tuner relies on, for every workload and every formulation."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.workloads.engines import error, plain_factory, route
from workloads import catalog
from workloads.errors import WorkloadError
from workloads.graph.layers import LAYERS
from workloads.graph.structure import generate

every_workload = pytest.mark.parametrize("name", catalog.NAMES)


def small(name, seed=0):
    return catalog.get(name).problem("small", None, seed)


def distinct_graphs(problem, name):
    knobs = catalog.get(name).knobs()
    routes = (
        dict(zip(knobs, values, strict=True)) for values in itertools.product(*(k.values for k in knobs.values()))
    )
    return {problem.graph(each).SerializeToString(): each for each in routes}


@every_workload
def test_every_formulation_is_valid_onnx_and_matches_the_reference(name):
    problem = small(name)
    default, sample = problem.graph({}), problem.samples()[-1]
    expected = problem.reference(sample)
    for data, each in distinct_graphs(problem, name).items():
        model = onnx.load_from_string(data)
        onnx.checker.check_model(model, full_check=True)
        assert (model.graph.input, model.graph.output) == (default.graph.input, default.graph.output), each
        outputs = plain_factory(model)(sample)
        assert outputs.keys() == expected.keys()
        assert max(error(outputs[key], expected[key]) for key in expected) <= (0 if name == "knapsack" else 1e-5), each


@every_workload
def test_every_knob_value_changes_some_graph(name):
    problem = small(name)
    if name in LAYERS:  # Dense enough that even the largest step cannot hold a bucket.
        problem = replace(problem, structure=generate(200, 6000, np.random.default_rng(0)))
    reached = {setting for each in distinct_graphs(problem, name).values() for setting in each.items()}
    knobs = catalog.get(name).knobs().values()
    assert reached == {(knob.name, value) for knob in knobs for value in knob.values}


@every_workload
def test_graphs_and_samples_depend_only_on_the_seed_and_own_knobs(name):
    defaults = {knob.name: knob.default for knob in catalog.get(name).knobs().values()}
    assert small(name).graph({}) == small(name).graph({**defaults, "-ort:threads": "2"})
    first, again, other = (small(name, seed).samples()[0] for seed in (0, 0, 1))
    assert all(np.array_equal(first[key], again[key]) for key in first)
    assert not all(np.array_equal(first[key], other[key]) for key in first)


@every_workload
def test_references_are_finite_and_not_constant(name):
    problem = small(name)
    for sample in problem.samples():
        for output in problem.reference(sample).values():
            assert output.dtype.itemsize == 8
            assert np.isfinite(output).all()
            assert np.ptp(output) > 0


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: catalog.get("napsack"), "knapsack, graph-attention, graph-conv, transport"),
        (lambda: catalog.get("knapsack").problem("huge", None, 0), "small, medium, large"),
        (lambda: catalog.get("knapsack").problem("small", "file", 0), "only one"),
        (lambda: small("knapsack", seed=-1), "seed"),
        (lambda: small("knapsack").graph(route(shift="roll")), "-workload:shift cannot be 'roll'.*gather"),
    ],
)
def test_a_wrong_choice_is_refused_with_the_right_ones(ask, message):
    with pytest.raises(WorkloadError, match=message):
        ask()


def test_the_catalog_imports_nothing_heavy():
    code = "import sys, workloads.catalog; print({'numpy', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@every_workload
@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_best_formulation_names_only_the_workloads_own_values(name, on_cpu):
    best, knobs = catalog.best_formulation(name, on_cpu), catalog.get(name).knobs()
    assert best or not on_cpu
    assert all(value in knobs[knob].values for knob, value in best.items())
