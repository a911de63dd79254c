"""Only `routes` knows how an expression is spelled, and only the code that reads the user's own asks it."""

import ast
import re

import grimp

from tests.conftest import ROOT

READERS = {
    "tuner.backends.choice": "chooses the back end whose knobs the user's expression names",
    "tuner.backends.trt.knobs": "lists the knobs that it names, where there is no TensorRT to ask",
    "tuner.subject.model": "tells precision which regions and formats it names",
    "tuner.sweep.space": "turns it into the space to search",
    "tuner.sweep.existing_cache": "compares it with the stored one",
    "tuner.sweep.renewal": "brings a stored one up to date",
    "tuner.store.route_file": "stores the signature of each region that it names",
    "tuner.check.run": "reads a route file's",
    "tuner.check.renaming": "follows a route file's regions to their new names",
    "tuner.check.retune": "narrows a route file's to the knobs that are left",
    "tuner.cli.knobs": "reads the pattern that the user typed",
    "tuner.cli.run": "prints it for --dryRun",
    "tuner.cli.workload_engines": "reads the route that the user typed",
    "tuner.reports.page": "shows it",
}
TYPED_NAMES = {"Term", "matching_knobs"}
"""These take or are plain values, and no text of an expression."""
SYNTAX = re.compile(r"=\\?\*|=\\?\[(?!')")


def sources():
    for package in ("tuner", "workloads"):
        for path in (ROOT / package).rglob("*.py"):
            yield ".".join(path.relative_to(ROOT).with_suffix("").parts), ast.parse(path.read_text())


def handles_expressions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            names = {alias.name for alias in node.names}
            if node.module.startswith("routes.expression") and names - TYPED_NAMES:
                return True
            if node.module == "routes" and names & {"parse", "expression", "expression_edits"}:
                return True
    return False


def spelled_terms(tree):
    """Pieces of an expression's syntax. A text with spaces around them is a sentence that shows an example."""
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return [text for text in texts if SYNTAX.search(text) and len(text.split()) < 4]


def test_only_the_readers_of_the_users_expression_handle_one():
    assert {module for module, tree in sources() if handles_expressions(tree)} <= set(READERS)
    assert set(READERS) <= grimp.build_graph("tuner", cache_dir=None).modules


def test_nothing_outside_routes_spells_an_expression():
    assert {module: terms for module, tree in sources() if (terms := spelled_terms(tree))} == {}


def test_both_checks_see_what_they_look_for():
    assert spelled_terms(ast.parse('terms = [f"{name}=*" for name in names]'))
    assert handles_expressions(ast.parse("from routes import parse"))
