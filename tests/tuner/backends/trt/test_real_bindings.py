"""Every class, method, signature and enum that we or the stand-in use is NVIDIA's, in 11.1 and the newest release."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tuner.backends.trt import real_bindings
from tests.tuner.backends.trt.real_bindings import missing_members, misuses, sources
from tuner.backends.trt.nvml import THROTTLES

FOLDER = Path(sys.prefix, "tensorrt-bindings")


@pytest.mark.parametrize("release", ["11.1", "newest"])
def test_tensorrts_bindings_have_all_that_we_use(release):
    if not (FOLDER / release).is_dir() and not os.environ.get("TUNER_REQUIRE_BINDINGS"):
        pytest.skip("needs TensorRT's bindings, which `scripts/setup dev` installs")
    command = [sys.executable, real_bindings.__file__, FOLDER / release]
    found = json.loads(subprocess.check_output(command))
    assert found["faults"] == [] and found["uses"] > 120
    assert found["version"].startswith("11.1.") == (release == "11.1")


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
