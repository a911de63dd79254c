"""The real TensorRT-RTX parser and builder, which need no GPU. No engine is run."""

import re

import numpy as np
import pytest

from tests.workloads.engines import route
from workloads import catalog
from workloads.graph.layers import generate_inputs
from workloads.graph.problem import LAYERS, GraphProblem
from workloads.graph.structure import generate
from workloads.knapsack.formulations import step_graph
from workloads.transport.formulations import sums_graph

trt = pytest.importorskip("tensorrt_rtx")


class Log(trt.ILogger):
    """Keeps every message."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def log(self, severity, message):
        self.lines.append(message)


# TensorRT keeps the first logger that a process gives it.
LOG = Log()


def activation_bytes(model):
    LOG.lines.clear()
    builder = trt.Builder(LOG)
    network = builder.create_network()
    parser = trt.OnnxParser(network, LOG)
    assert parser.parse(model.SerializeToString()), LOG.lines[-3:]
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    assert builder.build_serialized_network(network, config) is not None, LOG.lines[-3:]
    return int(re.search(r"Total Activation Memory: (\d+)", "\n".join(LOG.lines))[1])


def test_the_knapsacks_sliding_row_builds_in_less_memory_than_its_table():
    sliding = activation_bytes(catalog.get("knapsack").problem("small", None, 0).graph({}))
    assert sliding < activation_bytes(step_graph(2001, np.int32, {}, every_row=True))


def test_the_knapsack_builds_for_large_values():
    assert activation_bytes(step_graph(2001, np.int64, {})) > activation_bytes(step_graph(2001, np.int32, {}))


def online_and_default_bytes(name):
    structure = generate(400, 40_000, np.random.default_rng(0))
    problem = GraphProblem(structure, LAYERS[name], generate_inputs(LAYERS[name], 400, 0))
    return activation_bytes(problem.graph(route(layout="online"))), activation_bytes(problem.graph({}))


def test_online_attention_builds_in_less_memory_than_the_default():
    online, default = online_and_default_bytes("graph-attention")
    assert online < default


def test_both_convolutions_build_without_storing_a_message_for_each_edge():
    assert max(online_and_default_bytes("graph-conv")) < 40_000 * 32 * 4 / 10


def test_tiled_transport_builds_in_less_memory_than_the_default():
    problem = catalog.get("transport").problem("small", None, 0)
    assert activation_bytes(problem.graph(route(passes="tiled"))) < activation_bytes(problem.graph({}))


def test_the_stored_kernel_builds_as_a_sweep_and_as_the_solver_ask_for_it():
    for both_matrices in (True, False):
        assert activation_bytes(sums_graph(200, 150, route(passes="kernel"), both_matrices)) > 0
