import shutil
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tuner
from tests.tuner.backends.ort import models
from tuner.backends.ort.backend import OnnxRuntimeBackend
from tuner.settings import Settings

X = {"x": np.arange(4, dtype=np.float32)[None]}
QUICK = ["--backend=onnxruntime", "--iterations=1", "--duration=0", "--warmUp=0"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("there is no gcc to build a custom operator with")
    path = tmp_path_factory.mktemp("it's") / "libtwice.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("twice.c")], check=True)
    return path


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[1,4] x) => (float[1,4] y) <float[1,4] a> { a = example.Twice(x)  b = Identity(a)  y = Neg(b) }"
    return models.parsed(tmp_path / "m.onnx", text)


def test_a_sweep_load_engine_and_the_snippet_use_the_library(library, model, cli):
    ran = cli("run", f"--model={model}", f"--customOps={library}", "--maxTrials=2", "--saveEngine=e.onnx", *QUICK)
    assert ran.code == 0, ran.err
    assert cli("run", "--continue", "--tuningCacheFile=m.tuning.jsonl", "--json").json["reference"] == "onnxruntime"
    np.testing.assert_array_equal(tuner.load_engine("e.onnx", custom_ops=[library])(X)["y"], -2 * X["x"])
    scope = {}
    exec(textwrap.dedent(ran.out[ran.out.index("    import onnxruntime") :].partition("\n\n")[0]), scope)
    np.testing.assert_array_equal(scope["session"].run(None, X)[0], -2 * X["x"])
    with pytest.raises(tuner.TunerError, match=r"libtwice\.so.* custom_ops"):
        tuner.load_engine("e.onnx")


def test_optimisers_are_listed_and_layers_profiled(library, model, new_folder):
    backend = OnnxRuntimeBackend(Settings(custom_ops=(library,)))
    assert "-ort:optimizer:Level1_RuleBasedTransformer" in backend.knobs([model]).knobs
    engine = backend.build(model, {}, [], new_folder()).engine
    assert [layer.kind for layer in backend.profile(engine, model, X, 1)] == ["Twice", "Neg"]


@pytest.mark.parametrize(("flags", "words"), [([], "with --customOps"), (["--customOps=m.onnx"], "RegisterCustomOps")])
def test_a_missing_or_wrong_library_is_explained(flags, words, model, cli):
    ran = cli("run", f"--model={model}", *flags, *QUICK)
    assert ran.code == 2 and words in ran.err
