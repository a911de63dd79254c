"""Precision from the command line to the verdict, on the real runtime."""

import json
import math
from pathlib import Path

import numpy as np
import onnx
import pytest

import tuner
from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import listing, parsed
from tuner.backends.reference import reference_runner
from tuner.graph.onnx_files import model_nodes
from tuner.precision.region import original_node

QUICK = ["--backend=onnxruntime", "--iterations=1", "--duration=0", "--warmUp=0", "--json"]
ALL_INT8 = "--setBuildRoute=-precision:.*=int8"


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def ran(samples, *flags):
        for number, sample in enumerate(samples):
            Path("samples").mkdir(exist_ok=True)
            np.savez(f"samples/{number}.npz", **sample)
        return cli("run", "--model=m.onnx", *(["--loadInputs=samples"] if samples else []), *QUICK, *flags)

    return ran


def test_the_passing_set_only_shrinks_as_epsilon_falls(run, tmp_path):
    samples = models.samples(models.chain(tmp_path / "m.onnx"))
    exact = reference_runner(tmp_path / "m.onnx")

    def sweep(epsilon):
        """The routes that pass, and each route's loss. Unoptimised, the default computes just as the reference does."""
        flags = [
            "--tunePrecision",
            "--accuracyConfidence=0",
            "--tuneBuildRoutes=-ort:level=none -precision:.*=[keep|int8]",
            "--tuningSearch=full",
            "--saveEngine=e.onnx",
        ]
        ran = run(samples, *flags, "--accuracyAlgorithm=lInf", f"--accuracyThreshold={epsilon!r}")
        assert ran.code == 0
        shipped = tuner.load_engine("e.onnx")
        assert max(np.abs(shipped(x)["y"].astype(float) - exact(x)["y"]).max() for x in samples) <= epsilon
        rows = [json.loads(line) for line in Path(ran.json["cache"]).read_text().splitlines()]
        trials = {row["build_route"]: row for row in rows if row.get("kind") == "trial"}
        assert len(trials) == 16
        passing = {route for route, row in trials.items() if row["status"] == "ok"}
        return passing, {route: row["accuracy_loss"]["y"] for route, row in trials.items()}

    everything, losses = sweep(math.inf)
    assert everything == set(losses)
    ranked = sorted(losses, key=losses.get)
    assert sweep(losses[ranked[7]]) == (set(ranked[:8]), losses)
    assert sweep(0.0) == ({ranked[0]}, losses)
    assert ranked[0].count("=keep") == 4


def test_a_sample_that_was_not_calibrated_on_fails_a_route_that_fits_the_rest(run, tmp_path):
    *usual, last = models.samples(models.residual(tmp_path / "m.onnx", blocks=1))
    bright = {"x": 8 * last["x"]}
    flags = [ALL_INT8, "--accuracyAlgorithm=relL2", "--accuracyThreshold=0.2", "--saveEngine=e.onnx"]
    held_out = run([*usual, bright], *flags)
    assert (held_out.code, held_out.json["verdict"], Path("e.onnx").exists()) == (1, "failed", False)
    assert run([bright, *usual], *flags).json["verdict"] == "built"


def test_generated_data_earns_a_warning_and_real_samples_do_not(run, tmp_path):
    samples = models.samples(models.chain(tmp_path / "m.onnx"))
    flags = ["--tunePrecision", "--accuracyAlgorithm=cos", "--accuracyThreshold=0.1", "--maxTrials=1"]
    flags.append("--accuracyConfidence=0")
    generated, real = run([], *flags), run(samples, *flags)
    for ran, is_warned in ((generated, True), (real, False)):
        assert ("generated data" in ran.err) == is_warned
        assert any("generated data" in note for note in ran.json["notes"]) == is_warned


def test_the_saved_model_is_standard_onnx_and_computes_what_the_engine_does(run, tmp_path):
    samples = models.samples(models.transformer(tmp_path / "m.onnx", layers=1))
    ran = run(samples, ALL_INT8, "--accuracyThreshold=inf", "--saveEngine=e.onnx", "--saveModel=int8.onnx")
    assert ran.code == 0
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert {node.domain for node in onnx.load("int8.onnx").graph.node} == {""}
    assert models.operators("int8.onnx").count("Cast") == 6
    saved, engine = (tuner.load_engine(name)(samples[0])["y"] for name in ("int8.onnx", "e.onnx"))
    np.testing.assert_array_equal(saved, engine)


COS = ["--accuracyAlgorithm=cos", "--accuracyThreshold=1e-2"]


def searched(ran):
    return {name: values for name, values in ran.json["knobs"].items() if name.startswith("-precision:")}


def test_an_old_flag_searches_its_formats(run, tmp_path):
    models.chain(tmp_path / "m.onnx")
    assert set(map(tuple, searched(run([], "--int4", "--dryRun", *COS)).values())) == {("keep", "w4", "w4_fast")}
    refused = run([], "--fp16", "--dryRun", *COS)
    assert refused.code == 2 and "--fp16 asks for fp16, but this back end does not run it" in refused.err


def test_the_named_gpu_decides_which_formats_are_offered(cli, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    flags = [
        "run",
        "--backend=tensorrt-rtx",
        f"--model={models.chain(tmp_path / 'm.onnx')}",
        "--computeCapability=sm_86",
    ]
    offered = searched(cli(*flags, "--best", "--dryRun", "--json", *COS))
    assert offered["-precision:matmul_64x64:0"] == ["keep", "fp16", "bf16", "int8", "w8", "w4"]
    refused = cli(*flags, "--dryRun", "--setBuildRoute=-precision:.*=fp8")
    assert refused.code == 2 and "needs compute capability 8.9, and the GPU has 8.6" in refused.err


def test_a_dry_run_refuses_the_samples_that_a_run_would(run, tmp_path):
    models.chain(tmp_path / "m.onnx")
    refused = run([], "--dryRun", "--shapes=x:2x63")
    assert refused.code == 2 and "63" in refused.err


def test_a_model_with_nothing_to_convert_is_told_why(run, tmp_path):
    parsed(tmp_path, "g (double[2,8] x) => (double[2,8] y) { v = Cast<to=11>(w)  y = MatMul(x, v) }", w=(8, 8))
    refused = run([], "--tunePrecision", "--dryRun", *COS)
    assert refused.code == 2 and "1 MatMul in float64" in refused.err


@pytest.mark.parametrize("search", ["adaptive", "fast", "mixed-fast"])
def test_recipes_come_first_and_no_winner_is_larger_than_one_that_passes(run, tmp_path, search):
    samples = models.samples(models.chain(tmp_path / "m.onnx"))
    flags = ["--tunePrecision", "--objective=size", f"--tuningSearch={search}", "--accuracyConfidence=0"]
    summary = run(samples, *flags, "--accuracyAlgorithm=cos", "--accuracyThreshold=0.2", "--maxTrials=3").json
    first = summary["recipes"][0]
    assert first["name"].startswith("all w4") and first["passes"] and first["iter"] == 1
    assert summary["verdict"] == "smaller" and summary["engine_bytes"] <= first["engine_bytes"]


def test_recipes_keep_to_the_expression_and_are_not_built_again_on_continuing(run, tmp_path):
    samples = models.samples(models.chain(tmp_path / "m.onnx"))
    flags = ["--tuneBuildRoutes=-precision:.*=[keep|int8]", "--accuracyConfidence=0", *COS]
    before = run(samples, *flags, "--maxTrials=2").json
    after = run(samples, *flags, "--continue", "--maxTrials=3").json
    assert [(each["name"], each["iter"]) for each in after["recipes"]] == [("all int8", 1)]
    assert (sum(before["trials"].values()), sum(after["trials"].values())) == (2, 3)


def two_branches(folder):
    """As a merged decoder is. With five layers in each, one region has some of both."""
    branches = []
    for name in ("taken", "other"):
        layers = " ".join(f"[{name}_{n}] {name}{n + 1} = MatMul({name}{n}, w{n})" for n in range(5))
        branches.append(f"{name} () => (float[2,32] {name}5) {{ {name}0 = Neg(x) {layers} }}")
    text = f"""g (float[2,32] x, bool first) => (float[2,32] y) {{
        y = If(first) <then_branch = {branches[0]}, else_branch = {branches[1]}> }}"""
    parsed(folder, text, **{f"w{n}": (32, 32) for n in range(5)})
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal((2, 32), np.float32), "first": np.array(True)} for _ in range(4)]


def converted_nodes(model):
    nodes = model_nodes(onnx.load(model))
    return {original_node(node.name) for node in nodes if node.op_type in ("MatMulInteger", "MatMulNBits")}


def test_a_search_converts_no_branch_that_the_samples_leave_out(run, tmp_path):
    samples = two_branches(tmp_path)
    flags = ["--accuracyAlgorithm=cos", "--accuracyThreshold=0.5", "--accuracyConfidence=0"]
    summary = run(samples, *flags, "--tunePrecision", "--objective=size", "--maxTrials=2").json
    rows = [json.loads(line) for line in Path(summary["cache"]).read_text().splitlines()]
    built = next(row for row in rows if row.get("kind") == "trial")
    regions = listing(tmp_path / "m.onnx").regions
    offered = [word.partition("=")[0] for word in built["build_route"].split()]
    nodes = [node for name in offered if name in regions for node in regions[name].nodes]
    assert sorted(nodes) == [f"taken_{n}" for n in range(5)]
    (note,) = (note for note in summary["notes"] if "no sample reaches" in note)
    assert note.startswith("The search leaves these in float")

    named = run(samples, *flags, ALL_INT8, "--saveModel=named.onnx").json
    assert len(converted_nodes("named.onnx")) == 10
    assert any("their loss is not checked, as no sample reaches them" in note for note in named["notes"])
