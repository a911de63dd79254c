"""One engine's runs, layers and outputs, as trtexec's reporting flags ask for them."""

import statistics

import numpy as np

from tuner.core.shapes import format_shape
from tuner.core.text import printable, shorten
from tuner.measure.messages import EngineRun
from tuner.settings.reporting import ReportingSettings
from tuner.sweep.exports import layer_name

_USUAL_PERCENTILES = (90, 95, 99)


def engine_text(run: EngineRun, asked: ReportingSettings) -> str:
    times, percentiles = run.times_ms, asked.percentile or _USUAL_PERCENTILES
    figures = {"min": min(times), "median": statistics.median(times), "mean": statistics.fmean(times)}
    figures |= {f"p{each:g}": float(np.percentile(times, each)) for each in percentiles} | {"max": max(times)}
    lines = [f"On its own, in {len(times):,} runs at {shorten(run.shapes, 100)}:"]
    lines.append("  " + ", ".join(f"{name} {time:.4g} ms" for name, time in figures.items()))
    if asked.time_deserialize:
        lines.append(f"  It loaded in {run.load_ms:.4g} ms.")
    if count := asked.avg_runs:
        means = (statistics.fmean(times[at : at + count]) for at in range(0, len(times) - count + 1, count))
        listed = ", ".join(f"{mean:.4g}" for mean in means)
        lines.append(
            f"  The mean of each {count} runs, in ms: {listed}" if listed else f"  There were not {count} runs."
        )
    if asked.dump_optimization_profile:
        lines += ["", "Profiles, as min, opt and max:" if run.profiles else "Every input has a fixed shape."]
        lines += [
            f"  {index}  {name}: {', '.join(map(format_shape, (bounds.min, bounds.opt, bounds.max)))}"
            for index, profile in enumerate(run.profiles)
            for name, bounds in profile.items()
        ]
    if asked.dump_profile or asked.dump_layer_info:
        lines += ["", "Layers:"]
        total = sum(layer.time_ms or 0.0 for layer in run.layers) or 1.0
        for layer in run.layers:
            time = "" if layer.time_ms is None else f"{layer.time_ms:9.4f} ms {layer.time_ms / total:6.1%}  "
            kind = f"{layer.kind} {layer.tactic}".strip() + ": "
            lines.append(f"  {time * asked.dump_profile}{kind * asked.dump_layer_info}{layer_name(layer)}")
    if asked.dump_output:
        lines += ["", "Outputs:", *(f"  {name}: {text}" for name, text in run.outputs.items())]
    return "\n".join(map(printable, lines))
