"""Simulated build time of a default TensorRT sweep, beside the first release's: python -m scripts.bench.builds --help

Whole sweeps run on the stand-in, which charges each build the published time of its level and does not wait.
"""

import argparse
import itertools
import json
import math
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.standins.trt_setup import FOLDER, environment
from tests.tuner.backends.trt.models import WEIGHTS, node, save
from tuner.backends.trt.knobs import DEAD, UNSAFE, bundled_knobs

ROOT = Path(__file__).resolve().parents[2]
LEVEL = "-builder:optimization_level"
# One model on TensorRT 11.3, at levels 0 to 5. Other published runs took up to 6.3 times as long at 4 and 5.
RUN_MS = (28.6, 15.3, 16.1, 16.1, 15.8, 16.1)
BUILD_SECONDS = {"11.3": (13.5, 19, 39.8, 35.6, 34.9, 42.8), "slow": (13.5, 19, 39.8, 35.6, 224.3, 224.3)}
# A tiny model, as the probe's is, built in 6.3 to 8.7 s, and in 3.9 s with a warm cache.
TINY_SECONDS, WARM_SECONDS = 7.5, 3.9
HELPFUL, HARMFUL = 4, 12
SAME_GAIN = 1.005


@dataclass
class Sweep:
    """What one sweep built, in order, as (seconds, true speed-up), and the true speed-up of what it delivered."""

    builds: list[tuple[float, float]]
    gain: float

    @property
    def seconds(self):
        return sum(seconds for seconds, _ in self.builds)

    def seconds_to(self, gain):
        spent = itertools.accumulate(seconds for seconds, _ in self.builds)
        reached = (total for total, (_, own) in zip(spent, self.builds, strict=True) if own * SAME_GAIN >= gain)
        return next(reached, math.inf)


def draw_effects(seed):
    """Among the switches that both versions search, so that neither is favoured."""
    chance = random.Random(seed)
    flips = [
        f"{name}={'off' if knob.default == 'on' else 'on'}"
        for name, knob in bundled_knobs().items()
        if "on" in knob.values and name not in UNSAFE | DEAD and "deconv" not in name and "topk" not in name
    ]
    chosen = chance.sample(flips, HELPFUL + HARMFUL)
    effects = {token: {"time": chance.uniform(0.92, 0.98)} for token in chosen[:HELPFUL]}
    effects |= {token: {"time": chance.uniform(1.02, 1.3)} for token in chosen[HELPFUL:]}
    effects |= {f"{LEVEL}={level}": {"time": ms / RUN_MS[3]} for level, ms in enumerate(RUN_MS) if ms != RUN_MS[3]}
    return effects | {"-kgen:codegen:cuda_tile=2": {"fail": "Could not find any implementation for node dense"}}


def true_gain(tokens, effects):
    found = [effects[token] for token in tokens if token in effects]
    return 0.0 if any("fail" in effect for effect in found) else 1 / math.prod(effect["time"] for effect in found)


def sweep(source, folder, seed, times, shares):
    """A sweep that was stopped goes on from its cache, and one that has ended is only read."""
    effects, log, summary = draw_effects(seed), folder / "builds.jsonl", folder / "summary.json"
    if not summary.exists():
        nodes = [node("MatMul", ["x", "w"], ["h"], "dense"), node("Softmax", ["h"], ["y"], "softmax")]
        save(folder / "model.onnx", nodes, {"x": ("float32", [4, 16])}, {"y": ("float32", [4, 16])}, {"w": WEIGHTS})
        variables = environment(
            effects=effects,
            gpu_ms=RUN_MS[3],
            build_seconds=dict(enumerate(BUILD_SECONDS[times])),
            cached_share=WARM_SECONDS / TINY_SECONDS,
            cache_hides_knobs=not shares,
            build_log=str(log),
        )
        variables |= {"PYTHONPATH": f"{FOLDER}:{source}", "XDG_CACHE_HOME": str(folder / "cache")}
        flags = ["--onnx=model.onnx", f"--seed={seed}", "--warmUp=0", "--duration=0", "--continue", "--json"]
        command = [sys.executable, "-m", "tuner", "run", *flags]
        ran = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if ran.returncode:
            sys.exit(ran.stderr)
        summary.write_text(ran.stdout)
    builds = [
        (TINY_SECONDS, 0.0)
        if build["node"].startswith("probe")
        else (build["seconds"], true_gain([*build["route"].split(), f"{LEVEL}={build['level']}"], effects))
        for build in map(json.loads, log.read_text().splitlines())
    ]
    return Sweep(builds, true_gain(json.loads(summary.read_text())["route"].split(), effects))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the first release")
    parser.add_argument("work", type=Path, help="keeps the sweeps, so that a stopped run goes on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13], help="those under 10 were for tuning")
    parser.add_argument("--times", choices=BUILD_SECONDS, default="11.3")
    parser.add_argument("--unsafe-cache", action="store_true", help="the probe finds that routes cannot share a cache")
    given = parser.parse_args()
    print(
        "| Seed | Release: gain, builds, minutes | Today | Whole sweep | To the release's gain |\n|---|---|---|---|---|"
    )
    pairs = []
    for seed in given.seeds:
        name, today = f"{given.times}-{seed}", "today-unshared" if given.unsafe_cache else "today"
        old = sweep(given.release.resolve(), given.work.resolve() / "release" / name, seed, given.times, shares=True)
        new = sweep(ROOT, given.work.resolve() / today / name, seed, given.times, shares=not given.unsafe_cache)
        pairs.append((old, new))
        cells = [f"{each.gain:.3f}×, {len(each.builds)}, {each.seconds / 60:.0f}" for each in (old, new)]
        ratios = new.seconds / old.seconds, new.seconds_to(old.gain) / old.seconds_to(old.gain)
        print(f"| {seed} | {' | '.join(cells)} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)
    whole = sum(new.seconds for _, new in pairs) / sum(old.seconds for old, _ in pairs)
    as_good = sum(new.gain * SAME_GAIN >= old.gain for old, new in pairs)
    print(f"\nSimulated: {whole:.2f} of the release's build time, and at least its gain in {as_good} of {len(pairs)}.")


if __name__ == "__main__":
    main()
