"""Which of TensorRT's knobs change a plan, asked of TensorRT-RTX with no GPU.

    python -m scripts.bench.tensorrt_knobs FOLDER [CASE...]

Each case, such as encoder/fp16, is built with TensorRT's defaults spelled out, and then with each other value of each
knob. A value that mattered in an earlier case is built alone. The others are built several at a time, and a group that
changes anything is halved until the values that do so stand alone. Findings are kept in FOLDER, so cases can be run
apart. Once all are there, this prints a table and rewrites the hints that the tuner ships.
"""

import ctypes
import json
import math
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from tests.tuner.backends.trt import networks
from tests.tuner.backends.trt.real_compiler import RefusedError, compile_model
from tuner.backends.trt import knobs

NETWORKS = {
    "cnn": partial(networks.residual_cnn, blocks=1, has_decoder=True),
    "encoder": networks.encoder,
    "decoder": networks.decoder,
    "decoder-step": partial(networks.decoder, length=1, past=63),
}
CASES = [f"{network}/{value}" for network in ("cnn", "encoder", "decoder") for value in ("keep", "fp16", "int8")]
CASES.append("decoder-step/fp16")
REPEATS = 4
GROUP_SIZE = 8
OPERATORS = {"Conv": ["cnn"], "MatMul": ["encoder", "decoder", "decoder-step"]}
HINTS = Path(knobs.__file__).with_name("lively-knobs.json")
# For the integer knobs that are no enums.
SOME_VALUES = {
    "-peep:max": ("1",),
    "-cask_fusion:num_tactics": ("1",),
    "-mha_fusion:v2:noloop_step": ("32",),
    "-mha_fusion:v2:kv_loop_step": ("32",),
    "-mha_fusion:v2:q_loop_step": ("32",),
}
_IGNORED = re.compile(r"^(-[^=\s]+)=\S* invalid compilation option", re.MULTILINE)


def other_values(knob):
    values = knob.values
    if knob.open_ended:
        values = SOME_VALUES.get(knob.name) or knobs.SEARCHED_VALUES[knob.name]
    return [value for value in values if value != knob.default]


def build(model, shapes, route):
    """What the compiler made, and the knobs that it says it ignored."""
    with tempfile.TemporaryFile("w+") as printed:
        os.dup2(printed.fileno(), 1)
        compiled = compile_model(model, shapes, knobs=" ".join(f"{name}={value}" for name, value in route.items()))
        ctypes.CDLL(None).fflush(None)
        printed.seek(0)
        return compiled, set(_IGNORED.findall(printed.read()))


class Builder:
    """Builds in another process, since some values crash the compiler."""

    def __init__(self, model, shapes):
        self._build, self._pool = partial(build, model, shapes), ProcessPoolExecutor(1)

    def __call__(self, route):
        try:
            return self._pool.submit(self._build, route).result()
        except RefusedError:
            return None, set()
        except BrokenProcessPool:
            self._pool = ProcessPoolExecutor(1)
            return None, set()


def examine(case, scratch, suspects):
    """For each value, whether it changes the `layers`, only the `code`, or `nothing`; or `fails`; or is `unknown`."""
    network, value = case.split("/")
    model = NETWORKS[network](scratch / "model.onnx")
    samples = networks.samples(model)
    builder = Builder(networks.converted(model, [value], samples), networks.shapes(samples[0]))
    listed = knobs.bundled_knobs()
    defaults = {name: knob.default for name, knob in listed.items()}
    _, unknown = builder(defaults)
    defaults = {name: default for name, default in defaults.items() if name not in unknown}
    usual = [builder(defaults)[0] for _ in range(REPEATS)]
    assert all(each.layers == usual[0].layers for each in usual), "equal builds differ, so a change would show nothing"
    settings = [f"{name}={other}" for name, knob in listed.items() for other in other_values(knob)]
    effects = {setting: "unknown" for setting in settings if setting.partition("=")[0] in unknown}
    known = [setting for setting in settings if setting not in effects]
    rest = [setting for setting in known if setting not in suspects]
    # Related knobs are neighbours in the list and could mask each other, so a group takes them from far apart.
    count = math.ceil(len(rest) / GROUP_SIZE)
    groups = [rest[start::count] for start in range(count)] + [[setting] for setting in known if setting in suspects]
    while groups:
        group = groups.pop()
        effect = effect_of(defaults | dict(setting.split("=") for setting in group), builder, usual)
        if effect == "nothing" or len(group) == 1:
            effects |= dict.fromkeys(group, effect)
        else:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return effects


def effect_of(route, builder, usual):
    compiled, ignored = builder(route)
    if compiled is None:
        return "fails"
    if ignored:
        return "unknown"
    if [layer["Name"] for layer in compiled.layers] != [layer["Name"] for layer in usual[0].layers]:
        return "layers"
    if compiled.layers != usual[0].layers or compiled.plan_bytes != usual[0].plan_bytes:
        return "code"
    if compiled.plan_hash in [each.plan_hash for each in usual]:
        return "nothing"
    # Equal builds of some models differ in a few bytes, so other bytes count only if they come again.
    return "code" if builder(route)[0].plan_hash == compiled.plan_hash else "nothing"


def with_effect(effects, *kinds):
    return {setting for setting, effect in effects.items() if effect in kinds}


def count_knobs(settings):
    return len({setting.partition("=")[0] for setting in settings})


def report(found):
    print("| Case | Change the layers | Change only the code | Fail | Unknown to RTX |\n|---|---|---|---|---|")
    for case, effects in found.items():
        counts = [count_knobs(with_effect(effects, kind)) for kind in ("layers", "code", "fails", "unknown")]
        print(f"| {case} | " + " | ".join(map(str, counts)) + " |")
    hints = {}
    for operator, names in OPERATORS.items():
        cases = [effects for case, effects in found.items() if case.split("/")[0] in names]
        hints[operator] = sorted(set().union(*(with_effect(effects, "layers", "code") for effects in cases)))
        print(f"{operator}: {count_knobs(hints[operator])} knobs change a plan")
    print(f"In all: {count_knobs(set().union(*hints.values()))} of {len(knobs.bundled_knobs())}")
    HINTS.write_text(json.dumps(hints, indent=2) + "\n")


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    paths = {case: folder / f"{case.replace('/', '.')}.json" for case in CASES}
    for case in sys.argv[2:] or CASES:
        if not paths[case].exists():
            suspects = set()
            for path in filter(Path.exists, paths.values()):
                suspects |= with_effect(json.loads(path.read_text()), "layers", "code", "fails")
            with tempfile.TemporaryDirectory() as scratch:
                paths[case].write_text(json.dumps(examine(case, Path(scratch), suspects), indent=2))
            print(f"{case} is done", file=sys.stderr, flush=True)
    if all(path.exists() for path in paths.values()):
        report({case: json.loads(path.read_text()) for case, path in paths.items()})


if __name__ == "__main__":
    main()
