"""What `describe` and `knobs` say of a machine and of the flags."""

import re
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from onnx import numpy_helper

from routes import parse
from tests.conftest import ROOT
from tests.standins.trt_setup import environment
from tests.tuner.backends.trt import models
from tuner.backends.trt.knobs import BUNDLED_NOTE, DEAD, SEARCHED_VALUES, UNSAFE, builder_knobs, bundled_knobs
from tuner.backends.trt.options import pool_limits
from tuner.core.errors import TunerError
from tuner.graph.model import read_interface
from tuner.settings import Settings
from tuner.settings.table import TENSORRT_FLAGS
from tuner.settings.trtexec import NO_EFFECT
from tuner.subject.protocol import SubjectKnobs
from tuner.sweep.space import plan_search


@pytest.mark.parametrize(
    ("scenario", "flags", "message"),
    [
        ({"driver": 0}, {}, "No NVIDIA driver was found"),
        ({"driver": 12040}, {}, r"driver \(CUDA 12.4\) is too old"),
        ({"devices": 0}, {}, "sees no GPU"),
        ({}, {"device": 1}, "There is no GPU 1: CUDA sees 1"),
        ({"builder_starts": False}, {}, "cannot start on this GPU: CUDA initialization failure"),
        ({"routes": "missing"}, {"setBuildRoute": "-copy_ppg=off"}, "has no build routes, so -copy_ppg would"),
        ({"routes": "empty"}, {"setBuildRoute": "-copy_ppg=off"}, "has no build routes, so -copy_ppg would"),
        ({"release": "10.3.0"}, {"maxTactics": 3}, "10.3.0 does not have what --maxTactics needs"),
        ({"knobs": []}, {}, "has no knobs"),
        ({}, {"memPoolSize": "workspce:1"}, "Did you mean workspace"),
        ({}, {"memPoolSize": "workspace:-1"}, "takes a size"),
        ({}, {"memPoolSize": "workspace:99999999999999G"}, "takes a size"),
        ({}, {"memPoolSize": "512"}, "takes workspace:SIZE"),
        ({}, {"memPoolSize": "workspace:1,workspace:2"}, "twice"),
        ({}, {"memPoolSize": "dlaSRAM:1"}, "DLA"),
        ({}, {"tacticSources": "JIT_CONVOLUTIONS"}, r"takes \+ or -"),
        ({}, {"tacticSources": "-CUDNN"}, "does not have what CUDNN in --tacticSources needs"),
        ({}, {"tacticSources": "-JIT_CONVOLUTIONS,+JIT_CONVOLUTIONS"}, "both adds and drops"),
        ({}, {"preview": "runtimeActivationResize"}, r"--preview takes \+ or -"),
        ({}, {"preview": "+profileSharing0806"}, "before aliasedPluginIO1003 or"),
        ({}, {"tempfileControls": "in_memory"}, ":allow or :deny"),
        ({}, {"inputIOFormats": "fp16:nchw"}, "The formats are chw, chw2"),
        ({}, {"inputIOFormats": "half:chw"}, "takes entries such as"),
        ({}, {"outputIOFormats": "fp16:dla_linear"}, "DLA format"),
        ({}, {"weightStreamingBudget": "1G"}, "needs --allowWeightStreaming"),
        ({}, {"weightStreamingBudget": "120%", "allowWeightStreaming": True}, "a share such as 50%"),
        ({}, {"excludeLeanRuntime": True}, "need --versionCompatible"),
        ({}, {"pluginInstanceNorm": True, "vc": True}, "cannot go in a version-compatible"),
        ({}, {"runtimePlatform": "WindowsAMD64"}, "Add --skipInference"),
        ({}, {"noBuilderCache": True, "timingCacheFile": "cache"}, "Keep one"),
        ({}, {"tempdir": "absent"}, "is not a folder"),
        ({}, {"name": "tensorrt-rtx", "runtimePlatform": "WindowsAMD64"}, "Remove --runtimePlatform"),
        ({}, {"sparsity": "force"}, "polygraphy surgeon prune"),
        ({}, {"timingCacheFile": "."}, "not a regular file"),
        ({}, {"name": "tensorrt-rtx", "timingCacheFile": "cache"}, "has no timing cache"),
        ({}, {"name": "tensorrt-rtx", "hardwareCompatibilityLevel": "ampere+"}, "portable already"),
        ({}, {"name": "tensorrt-rtx", "tuneBuildRoutes": "-copy_ppg=[on|off]"}, "drops build routes silently"),
        ({}, {"name": "tensorrt-rtx", "versionCompatible": True}, "no lean runtime"),
        ({"driver": 0}, {"name": "tensorrt-rtx"}, "No NVIDIA driver was found"),
    ],
)
def test_each_fault_has_its_own_line(backend, device, scenario, flags, message):
    device.reset(**scenario)
    with pytest.raises(TunerError, match=message) as caught:
        backend(**flags).describe()
    assert type(caught.value) is TunerError and "\n" not in str(caught.value)


def test_missing_cuda_bindings_are_named(backend, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TunerError, match="pip install cuda-bindings"):
        patch.setitem(sys.modules, "cuda.bindings.runtime", None)
        backend().describe()


def test_a_repair_for_cuda_12_does_not_bring_in_the_packages_for_cuda_13(build, device, tmp_path, monkeypatch):
    (info := tmp_path / "site/tensorrt_cu12_bindings-11.3.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tensorrt_cu12_bindings\nVersion: 11.3\n")
    monkeypatch.syspath_prepend(info.parent)
    for library, package in (("lean", "tensorrt-lean-cu12`"), ("builder_resource", "reinstall tensorrt-cu12`")):
        device.reset(effects={"-copy_ppg=off": {"fail": f"Unable to load library: libnvinfer_{library}.so.11"}})
        with pytest.raises(TunerError, match=package):
            build("-copy_ppg=off")


def test_an_existing_engine_needs_no_build_flag_beside_those_that_load_it(backend, build):
    engine = build(allowWeightStreaming=True).engine
    tensorrt = backend(loadEngine=str(engine), weightStreamingBudget="50%")
    tensorrt.describe()
    with closing(tensorrt.load(engine)) as loaded:
        assert loaded._plan.engine.weight_streaming_budget_v2 == 500


def test_the_platform_holds_the_variables_that_change_a_build(backend, monkeypatch):
    monkeypatch.setenv("__LUNOWUD", "-peep:fc_h_fusion=off")
    platform = backend().describe()
    assert (platform.version, platform.device, platform.driver) == ("11.3.0.99", "Simulated GPU", "CUDA 13.0")
    assert platform.environment["__LUNOWUD"] == "-peep:fc_h_fusion=off"


@pytest.mark.parametrize(
    ("size", "expected"), [("512", 512 << 20), ("0.25M", 1 << 18), ("7B", 7), ("2k", 2048), ("1GiB", 1 << 30), ("0", 0)]
)
def test_pool_sizes_are_powers_of_two_and_mib_by_default(size, expected):
    assert pool_limits(f"workspace:{size}") == {"WORKSPACE": expected}


def test_inspection_takes_types_and_shape_inputs_from_the_network(backend, tmp_path):
    wide = models.single(tmp_path / "wide.onnx", "Neg", "float64")
    inspection = backend().inspect(wide, read_interface(wide))
    assert inspection.interface.inputs[0].dtype == "float32" and "float64 in the model" in inspection.notes[0]
    assert inspection.reduced_precision
    reshape = models.CASES["shape-input"](tmp_path / "reshape.onnx").model
    assert [spec.is_shape for spec in backend().inspect(reshape, inspection.interface).interface.inputs] == [
        False,
        True,
    ]


def test_the_bundled_list_is_that_of_tensorrt_11_3():
    knobs = bundled_knobs()
    assert (len(knobs), knobs.version) == (215, "2.21.55")
    assert {name for name in UNSAFE | DEAD if name not in knobs} == {"-builder:tiling_optimization_level"}


def test_a_live_list_wins_and_the_bundled_one_serves_only_a_dry_run(backend, device):
    device.scenario.knobs = ["-copy_ppg"]
    live = backend(dryRun=True).knobs([])
    assert (live.knobs.version, live.notes, "-kgen:tiling" in live.knobs) == ("stand-in", (), False)
    device.scenario.driver = 0
    bundled = backend(dryRun=True).knobs([])
    assert (bundled.knobs.version, bundled.notes) == ("2.21.55", (BUNDLED_NOTE,))
    with pytest.raises(TunerError, match="No NVIDIA driver"):
        backend().knobs([])


def test_a_search_leaves_out_unsafe_knobs_and_those_that_a_flag_fixed(backend):
    free, fixed = backend().knobs([]), backend(builderOptimizationLevel=5, noTF32=True).knobs([])
    assert not (UNSAFE | DEAD) & set(free.searched) and "-peep:match_dual_gemm" in free.searched
    assert set(free.searched) - set(fixed.searched) == {"-builder:optimization_level", "-builder:tf32"}
    assert free.searched_values["-builder:optimization_level"] == ("1", "2", "3", "4", "5")
    assert fixed.knobs["-builder:optimization_level"].default == "5"


def test_the_default_space_has_the_enums_and_no_bad_values_though_an_expression_may(backend):
    listed = backend().knobs([])
    space = plan_search(Settings(), listed.knobs, SubjectKnobs.of(listed).default_space).space
    assert sum(listed.knobs[name].open_ended for name in space.choices) == 10
    assert space.choices["-kgen:topk_algo"] == ("0", "16", "32", "64")
    assert space.choices["-kgen:codegen:cuda_tile"] == ("0", "1")
    assert parse("-kgen:codegen:cuda_tile=2 -kgen:topk_algo=8 -tactic:cudnn=on", listed.knobs).size == 1


def test_the_slow_levels_cost_more_than_whichever_level_is_the_default(backend):
    usual, slowest = (backend(**flags).knobs([]).build_costs for flags in ({}, {"builderOptimizationLevel": 5}))
    costs = usual["-builder:optimization_level"]
    assert costs["1"] < costs["3"] == 1 < costs["4"] < costs["5"] and slowest["-builder:optimization_level"]["5"] == 1
    assert backend("tensorrt-rtx").knobs([]).build_costs == {}


def test_attention_knobs_are_searched_only_where_there_may_be_attention(backend, tmp_path):
    dense = models.dense(tmp_path / "dense.onnx")
    assert "-mha_fusion:v2" in backend().knobs([dense]).knobs
    assert "-mha_fusion:v2" not in backend().knobs([dense]).searched
    for operator in ("Softmax", "Exp", "MultiHeadAttention"):
        assert "-mha_fusion:v2" in backend().knobs([dense, models.single(tmp_path / "other.onnx", operator)]).searched


@pytest.mark.parametrize("stored", ["inside", "outside", "constant"])
def test_sparse_kernels_are_searched_only_where_weights_are_sparse(backend, stored, tmp_path):
    found = []
    for kept in ([1, 1, 1, 1], [1, 0, 0, 1]):
        weights = {"w": (models.WEIGHTS * np.tile(kept, 4)[:, None]).astype(np.float16)}
        nodes, tensor = [models.node("MatMul", ["x", "w"], ["y"])], ("float16", [4, 16])
        if stored == "constant":
            nodes.insert(0, models.node("Constant", [], ["w"], value=numpy_helper.from_array(weights.pop("w"))))
        path = tmp_path / str(sum(kept)) / "model.json"
        model = models.save(
            path.with_suffix(".onnx"), nodes, {"x": tensor}, {"y": tensor}, weights, stored == "outside"
        )
        found.append("-builder:sparsity" in backend().knobs([model.rename(path)]).searched)
    assert found == [False, True]


def test_listing_knobs_and_loading_an_engine_stay_light(build):
    script = """
import sys, pathlib
from tuner.backends.trt.backend import TensorRtBackend as Backend
from tuner.settings import Settings
if sys.argv[1:]:
    Backend(Settings()).load(pathlib.Path(sys.argv[1]))
else:
    Backend(Settings(dry_run=True)).knobs([])
print(*sorted({"numpy", "onnx", "polygraphy"} & sys.modules.keys()))
"""
    for arguments, scenario, loaded in (([], {"driver": 0}, ""), ([build().engine], {}, "numpy")):
        command = [sys.executable, "-c", script, *arguments]
        assert subprocess.check_output(command, env=environment(**scenario), text=True).strip() == loaded


def test_the_page_for_trtexec_users_names_each_flag_and_knob():
    named = set(re.findall(r"`(-[\w:-]+)", (ROOT / "docs" / "tensorrt.md").read_text(encoding="utf-8")))
    flags = [*(flag.name for flag in TENSORRT_FLAGS.values()), *NO_EFFECT]
    assert {*(f"--{name}" for name in flags), *builder_knobs(Settings()), *UNSAFE, *DEAD, *SEARCHED_VALUES} <= named
