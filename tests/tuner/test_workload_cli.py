import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.conftest import ROOT
from tests.standins.trt_setup import simulated
from tuner.backends.ort.backend import OnnxRuntimeBackend
from tuner.cli.main import execute
from tuner.cli.workload_solve import solve
from tuner.reports.summary import summarise
from tuner.store.reading import read_cache
from workloads import catalog
from workloads.graph.problem import LAYERS
from workloads.knapsack import rows
from workloads.knapsack.solvers import METHODS
from workloads.transport.instance import line_densities

# Route files are for `tuner check`, whose own tests run them.
CONFIGS = sorted(path for path in (ROOT / "configs").glob("*.yaml") if ".route" not in path.suffixes)
ORT = "--backend=onnxruntime"
QUICK = (ORT, "--duration=0", "--warmUp=0", "--iterations=3")
BEST_KNAPSACK = "-workload:shift=pad -workload:control=scan -workload:unroll=4"
KNAPSACK = ("workload", "solve", "knapsack", "items.txt")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "items.txt").write_text("4 11\n6 2\n10 4\n12 6\n13 7\n")
    given = line_densities(200, 150)
    np.savez("line.npz", M=given.cost, a=given.a, b=given.b)
    return tmp_path


@pytest.fixture
def tuner(cli):
    def run(*arguments, code=0):
        """The JSON that is printed, or the error where the exit code is 2."""
        ran = cli(*arguments, "--json")
        assert ran.code == code, ran.err
        return ran.err if code == 2 else ran.json

    return run


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A cache whose winner is not the default, whatever the timings."""
    cache = tmp_path_factory.mktemp("sweep") / "knapsack.jsonl"
    fixed = "-workload:shift=slice -ort:threads=1 -ort:optimizer:ConstantSharing=off"
    routes = f"--tuneBuildRoutes={fixed} -workload:unroll=[1|2]"
    assert execute(["run", "--workload=knapsack", "--size=small", routes, f"--tuningCacheFile={cache}", *QUICK]) == 0
    return cache


def test_list_gives_every_workload_and_knob(tuner, cli):
    listed = tuner("workload", "list")["workloads"]
    assert [entry["name"] for entry in listed] == list(catalog.NAMES)
    assert listed[0]["knobs"]["-workload:control"] == {"values": ["loop", "scan"], "default": "loop"}
    assert "-workload:passes=[fused|multi|tiled|kernel]" in cli("workload", "list").out


def test_solve_offers_what_the_workloads_have():
    def choices(name, flag):
        return next(tuple(option.type.choices) for option in solve.commands[name].params if option.name == flag)

    assert tuple(solve.commands) == catalog.NAMES
    assert choices("knapsack", "method") == METHODS
    assert {name: choices(name, "layer") for name in LAYERS} == LAYERS


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from tuner.cli.main import execute\n"
        "execute(['workload', 'solve', 'transport', '--help']); execute(['bubble', '--stages=2', '--microbatches=2'])\n"
        "assert not {'numpy', 'onnx', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize("name", ["knapsack", "graph-attention", "graph-conv"])
def test_exported_flags_are_read_by_run(tuner, name, monkeypatch):
    flags = tuner("workload", "export", name, "--size=small", "--out=out")["flags"]
    assert any(flag.startswith("--refPair") for flag in flags) == (name == "knapsack")
    monkeypatch.chdir("out")
    result = tuner("run", *flags, "--maxTrials=1", *QUICK)
    assert (result["trials"]["ok"], result["reference"]) == (1, "files")


@pytest.mark.parametrize("name", catalog.NAMES)
def test_exported_files_are_raw_bytes_in_each_tensors_own_type(tuner, name):
    tuner("workload", "export", name, "--size=small", "--out=out")
    graph, problem = onnx.load("out/model.onnx").graph, catalog.get(name).problem("small", None, 0)
    inputs = problem.samples()[0]
    for stem, infos, arrays in (("input0", graph.input, inputs), ("output0", graph.output, problem.reference(inputs))):
        for info in infos:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            assert Path(f"out/{stem}_{info.name}.bin").read_bytes() == arrays[info.name].astype(dtype).tobytes()


@pytest.mark.parametrize(("passes", "matrix"), [("fused", "cost"), ("tiled", "cost"), ("kernel", "kernel")])
def test_an_export_takes_only_the_inputs_that_its_formulation_reads(tuner, passes, matrix):
    tuner("workload", "export", "transport", "--size=small", "--out=out", f"--setBuildRoute=-workload:passes={passes}")
    names = [matrix, "alpha", "beta"]
    assert [info.name for info in onnx.load("out/model.onnx").graph.input] == names
    assert {path.name for path in Path("out").glob("input0_*")} == {f"input0_{name}.bin" for name in names}


def test_an_exported_config_is_read_by_run(tuner):
    export = (
        "workload",
        "export",
        "transport",
        "--data=line.npz",
        "--out=a b",
        "--setBuildRoute=-workload:passes=tiled",
    )
    config = tuner(*export)["config"]
    assert "Loop" in {node.op_type for node in onnx.load("a b/model.onnx").graph.node}
    assert tuner("run", "--config", config, "--maxTrials=1", *QUICK)["trials"]["ok"] == 1
    assert "--overwrite" in tuner(*export, code=2)
    tuner(*export, "--overwrite")


def test_every_workload_has_a_config():
    assert {f"{name}.yaml" for name in catalog.NAMES} <= {path.name for path in CONFIGS}


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.name)
def test_each_config_tunes_its_workload(tuner, config):
    result = tuner("run", "--config", config, "--size=small", "--maxTrials=2", *QUICK)
    assert result["trials"]["ok"] + result["trials"]["duplicate"] == 2
    assert (result["reference"], Path(result["cache"]).name) == ("numpy", f"{config.stem}.tuning.jsonl")


def test_a_knapsack_is_solved_as_json_or_as_lines(tuner, cli):
    best = {"value": 23, "weight": 11, "items": [1, 3], "optimal": True}
    assert tuner(*KNAPSACK, ORT) == {**best, "backend": "onnxruntime", "route": BEST_KNAPSACK}
    assert cli(*KNAPSACK, ORT, "--method=greedy").out.startswith("value: 16\nweight: 6\nitems: 0 1\noptimal: False\n")


def solve_with_milp_after(statement):
    code = (
        "import ctypes, os, signal, scipy.optimize as so; from tuner.cli.main import main; real = so.milp\n"
        f"def milp(*args, **keys): {statement}; return real(*args, **keys)\n"
        "so.milp = milp; main()"
    )
    command = [sys.executable, "-c", code, *KNAPSACK, ORT, "--method=ilp", "--json"]
    return subprocess.run(command, capture_output=True, text=True)


def test_what_scipys_solver_prints_stays_out_of_the_json():
    ran = solve_with_milp_after("ctypes.CDLL(None).puts(b'chatter')")
    assert (json.loads(ran.stdout)["value"], "chatter" in ran.stderr) == (23, True)


def test_a_signal_stops_scipys_solver_without_waiting_for_python():
    assert solve_with_milp_after("os.kill(os.getpid(), signal.SIGTERM)").returncode == -signal.SIGTERM


def test_solving_on_the_tensorrt_stand_in(tuner):
    route = "--setBuildRoute=-builder:optimization_level=4"
    with simulated():
        result = tuner(*KNAPSACK, "--backend=tensorrt", route, "--method=table")
        assert (result["value"], result["backend"], result["route"]) == (23, "tensorrt", route.partition("=")[2])
        result = tuner("workload", "solve", "transport", "line.npz", "--eta=0.01", "--backend=tensorrt")
        assert (result["converged"], result["route"]) == (True, "-workload:passes=kernel")


def test_large_values_are_printed_exactly(tuner, folder):
    (folder / "items.txt").write_text(f"3 2\n{10**20 + 1} 1\n{10**20 + 2} 1\n{10**20 + 4} 1")
    assert tuner(*KNAPSACK, ORT)["value"] == 2 * 10**20 + 6


def test_a_json_file_is_solved_as_a_checkpointing_budget(tuner, folder):
    (folder / "b.json").write_text('{"memory": [0.0001, 1.0], "runtime": [8, 15.5], "max_memory": 1.0}')
    result = tuner("workload", "solve", "knapsack", "b.json", ORT)
    assert (result["value"], result["weight"], result["items"]) == (15.5, 1, [1])


def test_the_route_reaches_both_the_graph_and_the_back_end(sweep, tuner, monkeypatch):
    seen, build = [], OnnxRuntimeBackend.build

    def watched(self, model, route, *rest):
        seen.append((b"Slice" in model.read_bytes(), route.get("-ort:threads")))
        return build(self, model, route, *rest)

    monkeypatch.setattr(OnnxRuntimeBackend, "build", watched)
    for flag in (ORT, "--setBuildRoute=-workload:shift=slice -ort:threads=2", f"--tuningCacheFile={sweep}"):
        assert tuner(*KNAPSACK, ORT, flag, "--method=table")["value"] == 23
    assert seen == [(False, None), (True, "2"), (True, "1")]


@pytest.mark.parametrize(
    ("given", "used"),
    [("-ort:threads=1", f"-ort:threads=1 {BEST_KNAPSACK}"), ("-workload:unroll=2", "-workload:unroll=2")],
)
def test_a_route_gets_the_best_formulation_only_if_it_names_none(tuner, given, used):
    assert tuner(*KNAPSACK, ORT, f"--setBuildRoute={given}")["route"] == used


def test_hirschberg_on_a_cpu_uses_an_engine_only_on_a_route_that_is_given(tuner, monkeypatch):
    monkeypatch.setattr(rows, "_MIN_ENGINE_CELLS", 0)
    built, build = [], OnnxRuntimeBackend.build
    monkeypatch.setattr(OnnxRuntimeBackend, "build", lambda *arguments: built.append(1) or build(*arguments))
    # No choice fills the odd capacity and meets the bound, so no item is fixed.
    np.savetxt("items.txt", [(301, 2001), (1, 999), *((2 * size, 2 * size) for size in range(1, 301))], "%d")
    assert (tuner(*KNAPSACK, ORT)["value"], len(built)) == (2000, 0)
    assert (tuner(*KNAPSACK, ORT, "--setBuildRoute=-workload:shift=slice")["value"], len(built)) == (2000, 1)


def test_a_knapsack_that_needs_no_engine_starts_no_back_end():
    code = (
        f"import sys; from tuner.cli.main import execute; assert execute({list(KNAPSACK)}) == 0\n"
        "assert not {'onnx', 'onnxruntime', 'tensorrt', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_cache_must_fit_the_request(sweep, tuner, folder):
    flag = f"--tuningCacheFile={sweep}"
    assert "is a sweep of knapsack" in tuner("workload", "solve", "transport", "line.npz", flag, code=2)
    assert "tuned on onnxruntime" in tuner(*KNAPSACK, flag, "--backend=tensorrt", code=2)
    assert "not both" in tuner(*KNAPSACK, flag, "--setBuildRoute=-ort:threads=1", code=2)
    (folder / "begun.jsonl").write_text(sweep.read_text().splitlines(keepends=True)[0])
    assert "No route" in tuner(*KNAPSACK, "--tuningCacheFile=begun.jsonl", code=2)


def test_bubble_reads_a_stage_time_from_each_cache(sweep, tuner):
    time = summarise(read_cache(sweep)).time_ms
    result = tuner("bubble", *[f"--tuningCacheFile={sweep}"] * 2, "--microbatches=3")
    assert (result["stage_times_ms"], result["efficiency"]) == ([time, time], 0.75)
    assert result["total_time_ms"] == pytest.approx(4 * time)


def test_a_transport_plan_is_written_and_each_flag_takes_effect(tuner):
    command = ("workload", "solve", "transport", "line.npz", "--eta=0.001", ORT)
    result = tuner(*command, "--out=plan.npz")
    assert result["cost"] == pytest.approx(0.121677642, abs=3e-8)
    assert result["gradient_norm"] <= 1e-8
    assert np.vdot(np.load("plan.npz")["plan"], np.load("line.npz")["M"]) == pytest.approx(result["cost"], rel=1e-12)
    for flag in ("--noCandidates", "--reuseAnalysis=1", "--method=sinkhorn", "--tolerance=1e-4"):
        assert tuner(*command, flag)["iterations"] != result["iterations"]
    assert tuner(*command, "--maxIterations=3", code=1)["converged"] is False


def test_a_layer_is_written_with_its_nodes_and_generated_features(tuner, folder):
    np.savez("g.npz", edges=[[0, 1], [0, 2]], features=[[1], [2], [4], [8]])
    result = tuner("workload", "solve", "graph-conv", "g.npz", "--layer=mean", "--out=out.npz", ORT)
    assert (result["nodes"], result["edges"], result["features"]) == (4, 4, "file")
    assert np.load("out.npz")["output"].ravel().tolist() == [3, 1, 1, 0]
    (folder / "g.txt").write_text("7 3\n")
    result = tuner("workload", "solve", "graph-attention", "g.txt", "--layer=dot", "--out=out.npz", ORT)
    saved = np.load("out.npz")
    assert (result["features"], saved["nodes"].tolist()) == ("generated", [3, 7])
    np.testing.assert_array_equal(saved["output"], saved["value"][::-1])


def test_arrays_that_a_layer_does_not_read_are_named(cli):
    np.savez("g.npz", edge_index=[[0], [1]], num_nodes=2, x=np.ones((2, 4)), edge_weight=[3])
    assert "arrays in g.npz: x, edge_weight." in cli("workload", "solve", "graph-conv", "g.npz", ORT).err


def test_a_layer_never_swaps_the_users_features_for_generated_ones(tuner):
    np.savez("g.npz", edges=[[0, 1]], **dict.fromkeys(("query", "key", "value"), np.ones((2, 1, 1))))
    command = ("workload", "solve", "graph-attention", "g.npz", ORT)
    assert tuner(*command)["layer"] == "dot"
    assert "add the arrays target, source, attention" in tuner(*command, "--layer=gatv2", code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("solve knapsack absent.txt", "Cannot read absent.txt"),
        ("solve knapsack line.npz", "not a text file"),
        ("solve knapsack items.txt --setBuildRoute=-workload:shfit=pad", "Did you mean -workload:shift"),
        ("solve knapsack items.txt --setBuildRoute=-workload:layout=online", "Unknown knob"),
        ("solve knapsack items.txt --setBuildRoute=-workload:shift=[pad|slice]", "one value for each knob"),
        ("solve knapsack items.txt --tuningCacheFile=items.txt", "not a tuning cache"),
        ("solve transport items.txt --eta=1", "not an .npz file"),
        ("solve transport line.npz", "--eta"),
        ("solve transport line.npz --eta=nan", "eta is nan"),
        ("solve transport line.npz --eta=1 --tolerance=0", "tolerance"),
        ("solve transport line.npz --eta=1 --out=line.npz", "also an input"),
        ("export napsack --out=out", "Choose one of: knapsack"),
        ("export knapsack --out=items.txt", "is a file"),
        ("export knapsack --out=out --setBuildRoute=-ort:threads=1", "Unknown knob"),
    ],
)
def test_bad_input_is_refused_in_a_line(tuner, arguments, message):
    extra = [ORT] if arguments.startswith("solve") else []
    assert message in tuner("workload", *arguments.split(), *extra, code=2).splitlines()[-1]


def test_a_transport_engine_from_before_the_kernel_input_can_still_be_compared_with(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--workload=transport", "--size=small", "--setBuildRoute=", *QUICK]
    assert cli("run", *flags, "--saveRoute=route.yaml", "--saveEngine=old.onnx").code == 0
    engine = onnx.load("old.onnx")
    engine.graph.input.remove(next(each for each in engine.graph.input if each.name == "kernel"))
    onnx.save(engine, "old.onnx")
    [report] = cli("check", "route.yaml", "--against=old.onnx", "--tolerance=90%", "--json").json["files"]
    assert report["verdict"] != "error" and report["against_speedup"] > 0
