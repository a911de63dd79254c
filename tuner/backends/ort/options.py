"""What a route's `-ort:` knobs mean to the runtime: options for optimising a graph, and options for running one.

An option is an attribute of `SessionOptions` or, where its name has a dot, a session config entry. `LIBRARIES` is the
one exception.
"""

import os
from collections.abc import Mapping
from typing import Any

from tuner.backends.ort import cpu

Options = dict[str, Any]

ORT = "-ort:"
LEVEL = f"{ORT}level"
OPTIMIZER = f"{ORT}optimizer:"
FUSIONS = f"{ORT}fusions"
GELU_APPROXIMATION = f"{ORT}gelu_approximation"
THREADS = f"{ORT}threads"
PARALLEL = f"{ORT}parallel_branches"
BLOCK_BASE = f"{ORT}dynamic_block_base"
SPINNING = f"{ORT}spinning"
PREPACKING = f"{ORT}prepacking"
MEMORY_PATTERN = f"{ORT}memory_pattern"
MEMORY_ARENA = f"{ORT}memory_arena"
THREADING = (THREADS, SPINNING, PARALLEL, BLOCK_BASE)
SESSION_KNOBS = (LEVEL, OPTIMIZER, *THREADING, PREPACKING, MEMORY_PATTERN, MEMORY_ARENA)
"""A plain session ignores these. The others change the graph in the file."""

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
ENUMS = {"graph_optimization_level": "GraphOptimizationLevel", "execution_mode": "ExecutionMode"}
"""The attributes whose values name a member of one of the runtime's enums."""
LIBRARIES = "custom_ops"
"""The paths of the custom-operator libraries to register."""
POOL_VARIABLES = {
    "intra_op_num_threads": "ORT_INTRA_OP_NUM_THREADS",
    "inter_op_num_threads": "ORT_INTER_OP_NUM_THREADS",
}
"""The environment variable that sizes each pool where its option does not."""
UNOPTIMISED: Options = {"graph_optimization_level": LEVELS["none"]}
OPTIMISED: Options = {"graph_optimization_level": LEVELS["all"]}
"""As in a plain session."""
WITH_GELU_APPROXIMATION: Options = {"optimization.enable_gelu_approximation": "1"}
_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"

_RUN_SWITCHES: dict[tuple[str, str], Options] = {
    (PARALLEL, "on"): {"execution_mode": "ORT_PARALLEL"},
    (SPINNING, "off"): {"session.intra_op.allow_spinning": "0", "session.inter_op.allow_spinning": "0"},
    (PREPACKING, "off"): {"session.disable_prepacking": "1"},
    (MEMORY_PATTERN, "off"): {"enable_mem_pattern": False},
    (MEMORY_ARENA, "off"): {"enable_cpu_mem_arena": False},
}
STORED_OPTION_NAMES = frozenset(
    {"graph_optimization_level", _DISABLED_OPTIMIZERS, "intra_op_num_threads", "session.dynamic_block_base"}
).union(*_RUN_SWITCHES.values())
"""The options that an engine may ask to be opened with."""


def graph_options(route: Mapping[str, str]) -> Options:
    """The options that say which optimisers run when an engine is opened."""
    options: Options = {"graph_optimization_level": LEVELS[route.get(LEVEL, "all")]}
    disabled = [name.removeprefix(OPTIMIZER) for name in route if name.startswith(OPTIMIZER) and route[name] == "off"]
    if disabled:
        # With commas between the names, the runtime silently disables none of them.
        options[_DISABLED_OPTIMIZERS] = ";".join(disabled)
    return options


def approximates_gelu(route: Mapping[str, str]) -> bool:
    """The optimiser that does it belongs to the extended level."""
    return route.get(GELU_APPROXIMATION) == "on" and route.get(LEVEL, "all") in ("extended", "all")


def gelu_options(route: Mapping[str, str]) -> Options:
    """The options that put the approximation into a saved graph. They stop short of the level that picks layouts."""
    return graph_options({**route, LEVEL: "extended"}) | WITH_GELU_APPROXIMATION


def run_options(route: Mapping[str, str]) -> Options:
    """The options for running a graph, where they differ from the runtime's defaults."""
    options: Options = {}
    if (threads := route.get(THREADS, "auto")) != "auto":
        options["intra_op_num_threads"] = int(threads)
    if (block_base := route.get(BLOCK_BASE, "off")) != "off":
        options["session.dynamic_block_base"] = block_base
    for (name, value), switched in _RUN_SWITCHES.items():
        if route.get(name) == value:
            options |= switched
    return options


def within_limit(options: Options, pool_size: int | None) -> Options:
    """With that size for each thread pool that the runtime would otherwise size from the host's cores."""
    pools = list(POOL_VARIABLES)[: 2 if _is_parallel(options) else 1] if pool_size else []
    return options | {
        pool: pool_size for pool in pools if pool not in options and POOL_VARIABLES[pool] not in os.environ
    }


def effective(options: Options) -> Options:
    """Run options as they take effect here: with the CPU limit, and without those that others leave nothing to do."""
    options = within_limit(options, cpu.pool_size())
    idle = set()
    if options.get("intra_op_num_threads") == 1:
        idle |= {"session.dynamic_block_base", "session.intra_op.allow_spinning"}
    # The runtime plans no memory pattern for parallel execution.
    idle.add("enable_mem_pattern" if _is_parallel(options) else "session.inter_op.allow_spinning")
    return {name: value for name, value in options.items() if name not in idle}


def _is_parallel(options: Options) -> bool:
    return options.get("execution_mode") == "ORT_PARALLEL"
