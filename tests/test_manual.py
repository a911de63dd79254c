"""The manual's commands run and print what it shows, its links lead somewhere, and it leaves out no flag or key."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.conftest import ROOT
from tests.manual import models
from tests.manual.pages import examples, lines_not_printed
from tests.standins.steady_clock import REGISTRATION
from tests.standins.trt_setup import simulated, variables
from tuner.backends import BACKENDS
from tuner.reports.summary import Summary
from tuner.settings.arguments import FILE_ONLY
from tuner.settings.table import FLAGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = {
    "README.md": models.embedder,
    "docs/tutorial.md": models.embedder,
    "docs/deploying.md": models.embedder,
    "docs/guides/language-model.md": models.language_model,
    "docs/guides/detector.md": models.detector,
    "docs/guides/speech.md": models.speech_pipeline,
    "docs/guides/trtexec.md": models.embedder,
}
REFERENCE_PAGES = [page for page in PAGES if str(page.relative_to(ROOT)) not in GUIDES]
FEW_TRIALS = "--maxTrials=3"
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def name_of(page):
    return str(page.relative_to(ROOT))


def furnish(folder):
    chance = np.random.default_rng(0)
    names = ["x", "a", "b", "c", "y"]
    nodes = [helper.make_node("MatMul", [left, f"w{left}"], [right], f"fc_{right}") for left, right in pairwise(names)]
    weights = [numpy_helper.from_array(chance.standard_normal((64, 64), np.float32) / 8, f"w{n}") for n in names[:-1]]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 64]) for name in "xy")
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), folder / "model.onnx"
    )
    (folder / "samples").mkdir()
    for number in range(8):
        np.savez(folder / "samples" / f"{number}.npz", x=chance.standard_normal((8, 64), np.float32))
    shutil.copytree(ROOT / "configs", folder / "configs")


def run_outside(language, code, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    ran = subprocess.run([*RUNNERS[language], code], cwd=folder, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, f"{code}\n{ran.stdout}\n{ran.stderr}"
    return ran.stdout + ran.stderr


@pytest.mark.parametrize("page", [page for page in REFERENCE_PAGES if examples(page)], ids=name_of)
def test_a_pages_commands_run_in_order(page, tmp_path):
    furnish(tmp_path)
    for example in examples(page):
        run_outside(example.language, example.code, tmp_path)


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs an example, and gives what it printed. Time is simulated, and so is TensorRT for a command with a plan."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKENDS, "onnxruntime", REGISTRATION)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("tuner.measure.service.Measurer.pace", lambda self: None)

    def run_tuner(command, code):
        # A busy machine must not end a sweep early.
        command = re.sub(r"--tuningTimeOut[ =]\d+", "--tuningTimeOut=3600", command)
        words = shlex.split(command, comments=True)[1:]
        if words[0] == "run" and "--tunePrecision" in words and "--dryRun" not in words:
            words.append(FEW_TRIALS)
        with ExitStack() as stack:
            patch = stack.enter_context(monkeypatch.context())
            if ".plan" in command:
                for name, value in variables(gpu_ms=50).items():
                    patch.setenv(name, value)
                stack.enter_context(simulated(gpu_ms=50))
            else:
                patch.setattr("tuner.backends.choice.is_tensorrt_installed", lambda: False)
            ran = cli(*words)
        assert ran.code == code, f"{command}\n{ran.out}\n{ran.err}"
        return ran.err + ran.out

    def follow(example):
        if example.language == "python":
            return run_outside("python", example.code, tmp_path)
        printed = ""
        for command in example.commands:
            if command.startswith("tuner ") and not command.startswith("tuner record"):
                printed += run_tuner(command, code=int(example.shown.startswith("regression")))
            else:
                printed += run_outside("sh", command, tmp_path)
        return printed

    return follow


@pytest.mark.parametrize("name", GUIDES)
def test_a_guides_commands_print_what_it_shows(name, follow, tmp_path):
    GUIDES[name](tmp_path)
    steps = examples(ROOT / name)
    assert any(example.shown for example in steps)
    for example in steps:
        printed = follow(example)
        assert lines_not_printed(example.shown, printed) == [], printed


def test_the_readmes_first_summary_has_the_words_of_the_tutorials():
    first = re.search(r"^```text\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert lines_not_printed(first[1], (ROOT / "docs/tutorial.md").read_text()) == []


def test_shown_output_may_differ_in_its_figures_but_not_in_its_words():
    printed = "Faster: 2.000× the default's speed.\n  Changes   -a=on\n  Size      3 KiB, against 12 KiB"
    shown = "Faster: 1.5× the … speed.\n  Changes   int8 in a,\n            b\n  Size      20.5 MiB, against 86 MiB"
    assert lines_not_printed(shown, printed) == []
    assert lines_not_printed("Smaller: 2.000×\n  Recipes   all int8", printed) == ["Smaller: 2.000×", "Recipes"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_flag_and_json_key_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    flags = [f"--{flag.name}" for flag in FLAGS.values() if flag.name not in FILE_ONLY]
    assert [flag for flag in flags if not re.search(rf"{flag}\b", manual)] == []
    keys = (ROOT / "docs/command-line.md").read_text()
    assert [key for key in Summary.__annotations__ if f"`{key}`" not in keys] == []
