"""Commands and machines that must stop with one message, before any build."""

import pytest

from tests.tuner.backends.trt import models
from tuner.backends.choice import is_tensorrt_installed
from tuner.settings.arguments import is_taken
from tuner.settings.trtexec import NO_EFFECT, REFUSED

SWEEP = ["--onnx=model.onnx", "--tuneBuildRoutes=-copy_ppg=[on|off]", "--saveEngine=best.plan"]


@pytest.fixture
def refusal(cli, tmp_path, monkeypatch):
    """The last line of a run that says only which back end it took, and why it stops."""
    monkeypatch.chdir(tmp_path)
    models.dense(tmp_path / "model.onnx", "batch")

    def refusal(*flags):
        ran = cli("run", *flags)
        lines = [line for line in ran.err.splitlines() if not line.startswith("Back end: ")]
        assert (ran.code, ran.out, len(lines)) == (2, "", 1), ran.err
        assert not list(tmp_path.glob("*.jsonl*")) and not list(tmp_path.glob("*.plan"))
        return lines[0]

    return refusal


@pytest.mark.parametrize(
    ("scenario", "backend", "message"),
    [
        ({"driver": 0}, "auto", "No NVIDIA driver was found"),
        ({"routes": "missing"}, "auto", "has no build routes"),
        ({"routes": "empty"}, "auto", "has no build routes"),
        ({}, "tensorrt-rtx", "drops build routes silently"),
    ],
)
def test_an_unusable_machine_is_diagnosed_once(simulate, refusal, scenario, backend, message):
    simulate(**scenario)
    assert message in refusal(*SWEEP, f"--backend={backend}")


def test_bindings_without_their_libraries_are_not_taken_for_no_tensorrt(refusal, tmp_path, monkeypatch):
    package = tmp_path / "broken" / "tensorrt"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('libnvonnxparser.so.11: cannot open shared object file')")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    assert "installed but does not load: libnvonnxparser.so.11" in refusal("--onnx=model.onnx")


@pytest.mark.skipif(is_tensorrt_installed(), reason="needs a machine without TensorRT")
@pytest.mark.parametrize(("backend", "message"), [("tensorrt", "TensorRT is not"), ("auto", "TensorRT, which is not")])
def test_a_missing_tensorrt_is_diagnosed_once(refusal, backend, message):
    assert f"{message} installed" in refusal(*SWEEP, f"--backend={backend}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--optShapes=input:1x16"], ["'input'", "x"]),
        (["--minShapes=x:8x16", "--optShapes=x:4x16"], ["8x16", "4x16"]),
    ],
    ids=["report_01", "report_03"],
)
def test_a_bad_shape_never_reaches_the_builder(simulate, refusal, flags, words):
    simulate()
    line = refusal(*SWEEP, *flags)
    assert all(word in line for word in words)


@pytest.mark.parametrize("flag", ["--layerPrecisions=a:fp16", "--calib=table"])
def test_removed_precision_flags_are_refused_with_what_to_do(refusal, flag):
    line = refusal("--onnx=model.onnx", flag)
    assert "was removed" in line and "ONNX file" in line and "-precision:" in line


def test_every_other_flag_of_trtexec_is_refused_by_name(refusal):
    for name in [*" ".join(REFUSED).split(), "fromALaterRelease"]:
        assert is_taken(name) or f"--{name}" in refusal("--onnx=model.onnx", f"--{name}=1")


def test_a_flag_that_does_nothing_earns_a_note(simulate, cli):
    simulate()
    ran = cli("run", "--tuneBuildRoutes=-copy_ppg=*", "--dryRun", *(f"--{name}" for name in NO_EFFECT))
    assert ran.code == 0 and all(f"note: --{name} does nothing" in ran.err for name in NO_EFFECT)
