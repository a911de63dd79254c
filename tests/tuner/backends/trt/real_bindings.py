"""Holding the stand-in and our own source against NVIDIA's bindings.

Two releases cannot share a process, so as a program this takes the folder of one and prints what differs, as JSON.
"""

import ast
import enum
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[4]
SOURCE = ROOT / "tuner" / "backends" / "trt"
RTX_ONLY = {
    "DynamicShapesKernelSpecializationStrategy",
    "dynamic_shapes_kernel_specialization_strategy",
    "num_compute_capabilities",
    "set_compute_capability",
}
CLASS_OF_VARIABLE = {
    "attention": "IAttention",
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "engine": "ICudaEngine",
    "inspector": "EngineInspector",
    "layer": "IAttentionInputLayer",
    "levels": "ILogger",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "refitter": "Refitter",
    "runtime": "Runtime",
    "runtime_config": "IRuntimeConfig",
    "tensor": "ITensor",
    "timing_cache": "ITimingCache",
    "weights": "OnnxParserRefitter",
}
# What other things under those names have, besides what our source itself defines.
_NOT_TENSORRTS = {"USE_TENSORRT_RTX", "__class__", "get", "items", "kind", "nodes", "parse_model", "time_ms"}


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def overloads(function):
    """The parameters of each, as (name, has a default), from a pybind11 or Cython docstring or a Python function."""
    if inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
        return [[(name, it.default is not it.empty) for name, it in inspect.signature(function).parameters.items()]]
    signatures = re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*)\)", function.__doc__, re.MULTILINE)
    lists = [re.sub(r"\[.*?\]|<.*?>", "", signature).split(",") for signature in signatures]
    return [[(re.split("[:=]", it)[0].split()[-1], "=" in it) for it in items if it.strip()] for items in lists]


def differences(ours, real, path):
    """What a stand-in offers that the real module does not, or gives another value."""
    if isinstance(real, property):
        can_be_set = ours.fset if isinstance(ours, property) else True
        return [f"{path} cannot be set"] if can_be_set and not real.fset else []
    if isinstance(ours, enum.Enum | int) and not isinstance(ours, bool):
        return [] if int(ours) == int(real) else [f"{path} is {int(real)}"]
    if inspect.isfunction(ours):
        known = [[name for name, _ in overload] for overload in overloads(inspect.unwrap(real))]
        return [] if list(inspect.signature(ours).parameters) in known else [f"{path} takes {known}"]
    if not inspect.isclass(ours) and not inspect.ismodule(ours):
        return []
    found = []
    for name in ours.__members__ if isinstance(ours, enum.EnumMeta) else public(ours):
        member = getattr(ours, name)
        if not inspect.ismodule(member):
            is_real = hasattr(real, name)
            found += differences(member, getattr(real, name), f"{path}.{name}") if is_real else [f"{path}.{name}"]
    return found


def misuses(sources, trt, excused=frozenset()):
    """The uses of TensorRT in these texts that its bindings would refuse, and the number that they would take."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    others = _NOT_TENSORRTS | excused | _own_members(nodes)
    found, sound = [], 0
    for node in nodes:
        owner = _owner(node.value, trt) if isinstance(node, ast.Attribute) else None
        if owner is None or (node.attr in others and not hasattr(owner, node.attr)):
            continue
        if not hasattr(owner, node.attr):
            found.append(f"{ast.unparse(node)} does not exist")
        elif isinstance(node.ctx, ast.Store) and node.attr not in others and not getattr(owner, node.attr).fset:
            found.append(f"{ast.unparse(node)} cannot be set")
        elif node in calls and not _fits(calls[node], owner, getattr(owner, node.attr)):
            found.append(f"{ast.unparse(calls[node])} fits no signature")
        else:
            sound += 1
    return found, sound


def _own_members(nodes):
    """Those of our own modules and classes, but not what we set on TensorRT's objects."""
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    return functions | attributes | {"Description"}


def _owner(node, trt):
    name = (node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")).lstrip("_")
    if name == "trt":
        return trt
    if isinstance(node, ast.Attribute) and _owner(node.value, trt) is trt:
        return getattr(trt, name, None)
    return getattr(trt, CLASS_OF_VARIABLE[name], None) if name in CLASS_OF_VARIABLE else None


def _fits(call, owner, member):
    function = member.__init__ if inspect.isclass(member) else member
    has_self = inspect.isclass(member) or inspect.isclass(owner)
    keywords = {keyword.arg for keyword in call.keywords}
    for overload in overloads(function):
        rest = dict(overload[has_self + len(call.args) :])
        needed = {name for name, has_default in rest.items() if not has_default}
        if has_self + len(call.args) <= len(overload) and needed <= keywords <= rest.keys():
            return True
    return False


def sources():
    return [path.read_text(encoding="utf-8") for path in sorted(SOURCE.glob("*.py"))]


def missing_members(trt):
    """Of the enums whose members we look up by name."""
    from tuner.backends.trt import configuration, datatypes, layouts, loading, options

    wanted = {
        "BuilderFlag": [name for names in configuration.BUILDER_FLAGS.values() for name in names],
        "DataType": [*datatypes.NAMES, *datatypes.REDUCED, *options.IO_TYPES.values()],
        "ExecutionContextAllocationStrategy": loading.ALLOCATION_STRATEGIES.values(),
        "HardwareCompatibilityLevel": configuration.COMPATIBILITY_LEVELS.values(),
        "MemoryPoolType": options.POOLS.values(),
        "PreviewFeature": options.PREVIEW_FEATURES.values(),
        "RuntimePlatform": configuration.PLATFORMS.values(),
        "TacticSource": options.TACTIC_SOURCES,
        "TempfileControlFlag": options.TEMPFILE_CONTROLS.values(),
        "TensorFormat": [*options.IO_FORMATS.values(), *layouts.LAYOUTS],
    }
    return [
        f"{kind}.{name}" for kind, names in wanted.items() for name in names if not hasattr(getattr(trt, kind), name)
    ]


if __name__ == "__main__":
    sys.path[:1] = [sys.argv[1], str(ROOT), str(ROOT / "tests" / "standins" / "trt")]
    real = importlib.import_module("tensorrt_bindings")
    if real.__version__.startswith("10."):
        importlib.import_module("simulated_gpu").DEVICE.reset(release=real.__version__)
    faults, count = misuses(sources(), real, RTX_ONLY)
    faults += missing_members(real) + differences(importlib.import_module("tensorrt"), real, "tensorrt")
    print(json.dumps({"version": real.__version__, "faults": faults, "uses": count}))
