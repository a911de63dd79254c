"""Every class, method, signature and enum that we or the stand-in use is NVIDIA's, in 10.3, 11.1 and the newest."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tuner.backends.trt import real_bindings
from tests.tuner.backends.trt.real_bindings import missing_members, misuses, sources
from tuner.backends.trt.nvml import THROTTLES

FOLDER = Path(sys.prefix, "tensorrt-bindings")
# We ask for each of these before we use it, or use it only on RTX. `test_tensorrt_10.py` runs without them.
NOT_IN_10_3 = {
    "config.all_build_routes",
    "config.build_route",
    "config.l2_limit_for_tiling",
    "config.max_num_tactics",
    "engine.get_aliased_input_tensor",
    "library.trt.OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE",
    "parsed.network.mark_unfused_tensors_as_debug_tensors",
    "self.engine.create_runtime_config",
    "self.engine.get_engine_stat",
    "self.library.trt.EngineStat",
    "trt.IAttentionInputLayer",
    "trt.LayerType.ATTENTION_INPUT",
    "trt.TilingOptimizationLevel",
    "BuilderFlag.DISTRIBUTIVE_INDEPENDENCE",
    "BuilderFlag.MONITOR_MEMORY",
    "DataType.E8M0",
    "DataType.FP4",
    "HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY",
    "PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10",
}


def compared_with(release):
    if not (FOLDER / release).is_dir() and not os.environ.get("TUNER_REQUIRE_BINDINGS"):
        pytest.skip("needs TensorRT's bindings, which `scripts/setup dev` installs")
    return json.loads(subprocess.check_output([sys.executable, real_bindings.__file__, FOLDER / release]))


@pytest.mark.parametrize("release", ["11.1", "newest"])
def test_tensorrts_bindings_have_all_that_we_use(release):
    found = compared_with(release)
    assert found["faults"] == [] and found["uses"] > 120
    assert found["version"].startswith("11.1.") == (release == "11.1")


def test_tensorrt_10_lacks_only_what_we_ask_for_first_and_its_stand_in_has_no_more():
    found = compared_with("10.3")
    # Enums were numbered afresh in 11, and we name their members.
    faults = [fault for fault in found["faults"] if not re.fullmatch(r"tensorrt\.\w+\.\w+ is \d+", fault)]
    assert {fault.removesuffix(" does not exist") for fault in faults} == NOT_IN_10_3
    assert found["version"] == "10.3.0" and found["uses"] > 120


def test_so_have_those_of_rtx():
    rtx = pytest.importorskip("tensorrt_rtx")
    assert misuses(sources(), rtx)[0] + missing_members(rtx) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("get_aliased_input_tensor", "get_aliased_input"),
        ("config.l2_limit_for_tiling", "config.l2_limit"),
        ("context.profiler =", "context.active_optimization_profile ="),
        ("LayerInformationFormat.JSON", "LayerInformationFormat.Json"),
        ("trt.IProfiler", "trt.IProfile"),
        ("trt.Refitter(self.engine, library.logger)", "trt.Refitter(self.engine)"),
        ("ignore_mismatch=False", "ignore_mismatches=False"),
        ("self.engine.num_optimization_profiles", "self.engine.active_optimization_profile"),
    ],
)
def test_a_misspelt_name_or_a_wrong_call_in_our_source_is_noticed(right, wrong):
    assert misuses([source.replace(right, wrong) for source in sources()], pytest.importorskip("tensorrt_rtx"))[0]


def test_the_throttle_bits_are_nvmls():
    nvml = pytest.importorskip("pynvml")
    names = ("SwPowerCap", "HwSlowdown", "SyncBoost", "SwThermalSlowdown", "HwThermalSlowdown", "HwPowerBrakeSlowdown")
    assert [getattr(nvml, f"nvmlClocksEventReason{name}") for name in names] == list(THROTTLES)
