"""The manual's commands run, its links lead somewhere, and it leaves out no flag or key."""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.conftest import ROOT
from tuner.reports.summary import Summary
from tuner.settings.arguments import FILE_ONLY
from tuner.settings.table import FLAGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """`console` blocks need a GPU, a cluster or a download."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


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


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_a_pages_commands_run_in_order(page, tmp_path):
    furnish(tmp_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in blocks(page):
        ran = subprocess.run([*RUNNERS[language], code], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, f"{code}\n{ran.stdout}\n{ran.stderr}"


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
