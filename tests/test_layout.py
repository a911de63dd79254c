"""Imports go one way, the public surface stays small, and the parent stays light."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

import routes
import tuner
from tests.conftest import ROOT
from tuner.backends import BACKENDS

MAY_IMPORT_WORKLOADS = ("tuner/cli/", "tuner/subject/workload.py")


def statements(node):
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from statements(child)


def nodes(package, kind):
    """Each file of a package, with each of its statements of that kind."""
    for path in (ROOT / package).rglob("*.py"):
        yield from ((path, node) for node in statements(ast.parse(path.read_text())) if isinstance(node, kind))


def imports(package):
    """Each file of a package, with each top-level module that it imports."""
    for path, node in nodes(package, ast.Import | ast.ImportFrom):
        names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        yield from ((path.relative_to(ROOT).as_posix(), name.partition(".")[0]) for name in names)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("routes", "tuner workloads onnx onnxruntime tensorrt time datetime os subprocess multiprocessing threading"),
        ("workloads", "tuner onnxruntime tensorrt"),
        ("tuner", "torch pickle"),
    ],
)
def test_imports_go_one_way(package, forbidden):
    found = list(imports(package))
    assert found
    assert [pair for pair in found if pair[1] in {"tests", "scripts", *forbidden.split()}] == []


def test_only_the_model_source_and_the_command_line_import_workloads():
    importers = {path for path, module in imports("tuner") if module == "workloads"}
    assert importers and all(path.startswith(MAY_IMPORT_WORKLOADS) for path in importers), importers


def test_the_public_names_are_the_released_ones():
    assert sorted(routes.__all__) == ["Knobs", "RouteError", "make_search", "parse"]
    assert sorted(tuner.__all__) == ["TunerError", "load_engine", "tune"]


@pytest.mark.parametrize(
    ("words", "absent"),
    [
        (["--help"], "numpy rich yaml onnx onnxruntime"),
        (["run", "--workload=knapsack", "--size=small", "--maxTrials=1", "--backend=onnxruntime"], "onnx onnxruntime"),
    ],
)
def test_the_parent_process_loads_nothing_heavy(tmp_path, words, absent):
    code = f"import sys; from tuner.cli.main import execute; assert execute({words}) == 0; print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = set(ran.stdout.splitlines()[-1].split())
    assert "tuner" in loaded
    assert not loaded & {*absent.split(), "dask", "distributed", "tensorrt", "cuda"}


def test_no_packages_import_each_other_in_a_cycle():
    graph = grimp.build_graph("routes", "tuner", "workloads", cache_dir=None)
    packages = {module for module in graph.modules if graph.find_children(module)}
    needs = {package: set() for package in packages}
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module):
            ours, theirs = (name if name in packages else name.rpartition(".")[0] for name in (module, imported))
            if not f"{ours}.".startswith(f"{theirs}.") and not theirs.startswith(f"{ours}."):
                needs[ours].add(theirs)
    assert needs["tuner.sweep"]
    TopologicalSorter(needs).prepare()


def test_every_class_says_what_it_is():
    classes = [pair for package in ("routes", "tuner", "workloads") for pair in nodes(package, ast.ClassDef)]
    assert classes
    assert [f"{path.name}: {node.name}" for path, node in classes if not ast.get_docstring(node)] == []


def test_only_the_back_ends_ask_which_one_is_in_use():
    asking = re.compile(rf"""["']({"|".join(BACKENDS)})["']|[=!]= REFERENCE_BACKEND""")
    paths = [path.relative_to(ROOT) for path in (ROOT / "tuner").rglob("*.py") if asking.search(path.read_text())]
    assert {path.parts[1] for path in paths} == {"backends"}, paths
