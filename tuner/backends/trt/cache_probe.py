"""Whether a timing cache from the default route hides what another route would change. NVIDIA does not say.

What such a cache holds is the tactic that won for each layer. So only a knob that changes a choice of tactic can show
that sharing is safe, while any knob can show that it is not.
"""

import json
import sys
import tempfile
from pathlib import Path

from tuner.backends.options import BackendOptions
from tuner.backends.trt import inspector, probe_models
from tuner.backends.trt.cache_sharing import Verdict, platform_folder, write_verdict
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.identity import Kernels
from tuner.backends.trt.knobs import live_knobs
from tuner.backends.trt.library import TENSORRT, Library, open_library
from tuner.backends.trt.probe_builder import ProbeBuilder
from tuner.core.errors import BuildError
from tuner.core.plain import from_plain

TACTIC_KNOBS = {"-tactic:splitk": "off", "-cask:fp16_acc": "off", "-tactic:cask_conv_xmma_only": "on"}
"""Each narrows the kernels that are timed for one layer of the probe's model."""
CODE_KNOBS = {"-kgen:vectorization": "off", "-kgen:sigmoid_approx": "off"}
"""Each changes how a kernel is compiled, and the cache holds compiled kernels too."""
_REBUILDS = 2


def probe(builder: ProbeBuilder) -> Verdict:
    default = builder.kernels({})
    if default is None:
        return Verdict(False, "the inspector does not show which kernels a build chose")
    cache = builder.cache
    repeated = builder.kernels({}, cache)
    if repeated is None or _tactics_differ(repeated, default):
        return Verdict(False, "a cache does not repeat the default's tactics, so no change could be laid to a route")
    shown = []
    for name, value in (TACTIC_KNOBS | CODE_KNOBS).items():
        route = {name: value}
        try:
            cached = builder.kernels(route, cache)
            if cached is None:
                continue
            if name in TACTIC_KNOBS and _tactics_differ(cached, default):
                shown.append(f"{name}={value}")
            elif _is_hidden(builder, name, value, cached, repeated):
                return Verdict(False, f"the default route's cache hides what {name}={value} changes")
        except BuildError:
            continue
    if not shown:
        return Verdict(False, "no knob changed a choice of tactic, so nothing is known of the cache's key")
    return Verdict(True, f"with the default route's cache, another tactic is still chosen for {' '.join(shown)}")


def _is_hidden(builder: ProbeBuilder, name: str, value: str, cached: Kernels, default: Kernels) -> bool:
    """Whether the cache gave the default's kernels where no fresh build does. One build may differ by luck."""
    differ = _tactics_differ if name in TACTIC_KNOBS else _code_differs
    if differ(cached, default):
        return False
    for _ in range(1 + _REBUILDS):
        fresh = builder.kernels({name: value})
        if fresh is None or not differ(fresh, default):
            return False
    return True


def _tactics_differ(first: Kernels, second: Kernels) -> bool:
    """Whether some layer that both have runs another of the library's kernels."""
    ours, theirs = inspector.chosen_tactics(first.layers), inspector.chosen_tactics(second.layers)
    return any(ours[layer] != theirs[layer] for layer in ours.keys() & theirs.keys())


def _code_differs(first: Kernels, second: Kernels) -> bool:
    # A generated kernel's name does not cover all its code. The size shows more, unless a tactic has changed it.
    if inspector.generated_kernels(first.layers) != inspector.generated_kernels(second.layers):
        return True
    return first.layers == second.layers and first.plan_bytes != second.plan_bytes


def probe_and_record(library: Library, gpu: Gpu, settings: BackendOptions, folder: Path) -> Verdict:
    if not live_knobs(library):
        verdict = Verdict(True, "this TensorRT has no build routes that a cache could hide")
    else:
        try:
            verdict = probe(ProbeBuilder(library, settings, probe_models.choices(folder)))
        except BuildError as error:
            verdict = Verdict(False, f"the probe did not build. {str(error).rstrip('.')}")
    write_verdict(platform_folder(library, gpu), verdict)
    return verdict


def main() -> None:
    settings = from_plain(json.load(sys.stdin), BackendOptions)
    gpu = Gpu(settings.device or 0)
    with tempfile.TemporaryDirectory() as folder:
        probe_and_record(open_library(TENSORRT, settings), gpu, settings, Path(folder))
