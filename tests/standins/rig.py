"""A folder with a model and a script, and ways to run the tuner in it on the scripted back end."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from tests.standins.scripted import VARIABLE

ROOT = Path(__file__).resolve().parents[2]
QUICK = ["--warmUp=0", "--duration=0", "--iterations=5"]
THREE_KNOBS = {"-a": ["off", "on"], "-b": ["off", "on"], "-c": ["off", "on"]}


def write_doubler(path, doc=""):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "x"], ["y"], "double")], "doubler", [x], [y], doc_string=doc
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def on(knob, **effects):
    """A rule for the routes that turn this knob on."""
    return {"when": {knob: "on"}, **effects}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.model = folder / "model.onnx"
        self.cache = folder / "model.tuning.jsonl"
        self.engines = folder / "model.tuning.jsonl.engines"
        self.environment = {VARIABLE: str(folder / "script.json"), "PYTHONPATH": str(ROOT)}
        folder.mkdir(parents=True, exist_ok=True)
        write_doubler(self.model)
        self.script()

    def script(self, *rules, **options):
        partial = self.folder / "script.partial"
        partial.write_text(json.dumps({"knobs": THREE_KNOBS, "rules": rules, **options}))
        partial.replace(self.environment[VARIABLE])

    def sweep(self, *flags):
        """The words of a quick `tuner run` on the model."""
        given = {flag.partition("=")[0] for flag in flags}
        quick = [flag for flag in QUICK if flag.partition("=")[0] not in given]
        return ["run", f"--model={self.model}", f"--tuningCacheFile={self.cache}", *quick, *flags]

    def start(self, *words, **options):
        """The command as a real process."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder, "text": True} | options
        command = [sys.executable, "-m", "tests.standins.scripted_tuner", *words]
        return subprocess.Popen(command, env=os.environ | self.environment, **options)

    def log(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text().splitlines() if path.exists() else []

    @property
    def builds(self):
        """Every route whose build began."""
        return self.log("builds")

    def rows(self, kind=None):
        rows = [json.loads(line, parse_constant=_refuse) for line in self.cache.read_text().splitlines()]
        return [row for row in rows if kind in (None, row["kind"])]


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")
