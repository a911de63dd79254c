"""No files import each other in a circle, whether at the top, inside a function or only for types."""

import graphlib

import grimp
import pytest


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("routes", "tuner", "workloads", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert "tuner.sweep.run" in imports["tuner.api"], "imports inside functions must count"
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
