"""A back end that follows a script: any route can be made fast, wrong, or fatal. It is for the model y = 2x.

The script is JSON in the file that $SCRIPTED_BACKEND names. Each worker reads it afresh, so a test can change it.

    knobs          {"-a": ["off", "on"]}; the first value is the default
    rules          a list; one applies to the routes that have all the values in its "when", and may give
                   "time" (a factor), "error" (added to y), "build" and "run" (the name of a mishap below)
                   "only_where_x_starts" limits the error to one sample; "time_at_batch" is {"8": factor}
                   factors for "size", "time_in_streams", "time_when_hot" (after 300 ms with no pause) and
                   "stall" (one run in twenty); "lucky_once" (a route's first build); "tactic" names its one layer's;
                   "pair" is a mishap for when it is timed beside another engine
    inert          knobs that leave the engine as it is
    base_ms, noise (per run), build_noise (per build), build_seconds, engine_bytes
    fits           how many engines fit on the device at once
    version, device, driver, environment; device_state is [MHz, throttle reasons, other processes]
"""

import errno
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from routes.knobs import Knob, Knobs
from tuner.backends import BACKENDS
from tuner.backends.ort.precision import precision_traits
from tuner.backends.protocol import Built, DeviceState, Inspection, KnobList, Layer, Platform
from tuner.core.errors import BuildError, DeviceMemoryError, EngineError
from tuner.core.tensors import Bounds, Interface, TensorSpec

VARIABLE = "SCRIPTED_BACKEND"
REGISTRATION = replace(
    BACKENDS["onnxruntime"],
    factory=f"{__name__}:ScriptedBackend",
    preload=(__name__,),
    is_engine=lambda path: path.read_bytes().startswith(b"[{"),
)


def _log(name, text):
    with Path(os.environ[VARIABLE]).with_name(name).open("a") as log:
        print(text, file=log)


def _logged(name):
    return Path(os.environ[VARIABLE]).with_name(name).read_text().splitlines()


def _hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    _log("hanging.log", f"{os.getpid()} {child.pid}")
    time.sleep(600)


def _hold():
    """Until there is a file `go` beside the script, or for 30 seconds."""
    deadline = time.monotonic() + 30
    while not Path(os.environ[VARIABLE]).with_name("go").exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def _flood():
    _log("hanging.log", os.getpid())
    while True:
        os.write(1, b"x" * 65535 + b"\n")


def _abort():
    os.write(2, b"assertion failed in kernel 7\n")
    os.abort()


def _raise(error):
    raise error


MISHAPS = {
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "abort": _abort,
    "hang": _hang,
    "hold": _hold,
    "slow": lambda: (_log("runs.log", "run"), time.sleep(0.02)),
    "flood": _flood,
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "out-of-memory": lambda: bytearray(1 << 60),
    "exit": lambda: os._exit(0),
    "refuse": lambda: _raise(BuildError("no tactic fits <this> layer")),
    "engine-error": lambda: _raise(EngineError("illegal address")),
    "disk-full": lambda: _raise(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
}


class ScriptedBackend:
    engine_suffix = ".onnx"

    def __init__(self, settings):
        self.script = json.loads(Path(os.environ[VARIABLE]).read_text())
        self.precision = precision_traits(settings)
        self.loaded = 0
        self.last = None

    def describe(self):
        get = self.script.get
        return Platform("scripted", get("version", "1"), get("device", "G1"), get("driver"), get("environment", {}))

    def inspect(self, model, interface):
        return Inspection(interface, reduced_precision=False)

    def knobs(self, models):
        knobs = Knobs(Knob(name, tuple(values), values[0]) for name, values in self.script["knobs"].items())
        return KnobList(knobs, tuple(knobs))

    def build(self, model, route, profiles, folder):
        values = {name: route.get(name, listed[0]) for name, listed in self.script["knobs"].items()}
        spelled = " ".join(f"{name}={value}" for name, value in route.items())
        _log("builds.log", spelled)
        time.sleep(self.script.get("build_seconds", 0))
        luck = random.SystemRandom().gauss(0, self.script.get("build_noise", 0)) + 0.0
        for rule in self.rules(values):
            MISHAPS.get(rule.get("build"), bool)()
            if "lucky_once" in rule and _logged("builds.log").count(spelled) == 1:
                luck += math.log(rule["lucky_once"])
        values = {name: value for name, value in values.items() if name not in self.script.get("inert", ())}
        identity = json.dumps([values, luck])
        size = self.script.get("engine_bytes", 0) * math.prod(rule.get("size", 1) for rule in self.rules(values))
        (folder / "engine.onnx").write_text(identity.ljust(round(size)))
        return Built(folder / "engine.onnx", identity.replace(" ", ""))

    def load(self, engine, quickly=False):
        if self.loaded >= self.script.get("fits", 2):
            raise DeviceMemoryError("out of device memory")
        self.loaded += 1
        return ScriptedEngine(self, *json.loads(engine.read_text()))

    def declared(self, engine):
        x, y = (TensorSpec(name, "float32", (None, 4)) for name in "xy")
        return Interface((x,), (y,)), ({"x": Bounds((1, 4), (2, 4), (8, 4))},)

    def profile(self, engine, model, inputs, runs):
        loaded = ScriptedEngine(self, *json.loads(engine.read_text()))
        tactic = next((rule["tactic"] for rule in loaded.rules if "tactic" in rule), "")
        return [Layer(("double",), "Add", tactic, loaded.milliseconds)]

    def device_state(self):
        state = self.script.get("device_state")
        return state and DeviceState(state[0], tuple(state[1]), state[2])

    def rules(self, values):
        return [rule for rule in self.script.get("rules", ()) if rule.get("when", {}).items() <= values.items()]


class ScriptedEngine:
    method = "simulated"

    def __init__(self, backend, values, luck):
        self.backend = backend
        self.rules = backend.rules(values)
        factor = math.prod(rule.get("time", 1) for rule in self.rules)
        self.milliseconds = backend.script.get("base_ms", 2.0) * factor * math.exp(luck)

    def run(self, inputs):
        outputs = 2 * inputs["x"]
        for rule in self.rules:
            MISHAPS.get(rule.get("run"), bool)()
            if inputs["x"].flat[0] == rule.get("only_where_x_starts", inputs["x"].flat[0]):
                outputs = outputs + np.float32(rule.get("error", 0))
        return {"y": outputs}

    def time(self, inputs, runs):
        batch = str(len(inputs["x"]))
        factor = math.prod(rule.get("time_at_batch", {}).get(batch, 1) for rule in self.rules)
        noise = self.backend.script.get("noise", 0)
        for rule in self.rules if self.backend.loaded > 1 else ():
            MISHAPS.get(rule.get("pair"), bool)()
        if self.backend.last is not self:
            self.backend.last, self.busy_ms = self, 0.0
        times = []
        for _ in range(runs):
            stall = self.product("stall") if random.random() < 0.05 else 1
            heat = self.product("time_when_hot") if self.busy_ms > 300 else 1
            times.append(self.milliseconds * factor * stall * heat * random.lognormvariate(0, noise))
            self.busy_ms += times[-1]
        return times

    def time_streams(self, inputs, runs, streams):
        return statistics.fmean(self.time(inputs, runs)) * self.product("time_in_streams")

    def product(self, key):
        return math.prod(rule.get(key, 1) for rule in self.rules)

    def close(self):
        self.backend.loaded -= 1
