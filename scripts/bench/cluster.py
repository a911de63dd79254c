"""Sweeps on real Dask workers with simulated devices: a build sleeps, and an engine's time comes from a formula.

python scripts/bench/cluster.py throughput [--workers 16] [--build-seconds 5]
python scripts/bench/cluster.py files [--megabytes 256]
python scripts/bench/cluster.py interrupt [--workers 4]
"""

import argparse
import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT))

import psutil  # noqa: E402
import search_spaces  # noqa: E402

from tests.standins.rig import Rig, wait_until  # noqa: E402
from tests.standins.scripted import ScriptedBackend, ScriptedEngine  # noqa: E402
from tests.tuner.execution.cluster.nodes import listening, runs  # noqa: E402
from tuner.backends import BACKENDS, Registration  # noqa: E402
from tuner.backends.protocol import Built  # noqa: E402
from tuner.core.errors import BuildError  # noqa: E402
from tuner.core.progress import Progress  # noqa: E402


class SleepingBackend(ScriptedBackend):
    """Its routes are those of `search_spaces.sparse`."""

    def build(self, model, route, profiles, folder):
        problem = search_spaces.sparse(self.script["seed"])
        known = problem.space.baseline.with_changes(route)
        spread = self.script["spread"]
        time.sleep(self.script["build_seconds"] * random.Random(str(known)).uniform(1 - spread, 1 + spread))
        factor, _ = problem.measure(known)
        if factor is None:
            raise BuildError("this route does not build")
        (folder / "engine.onnx").write_text(json.dumps(factor))
        return Built(folder / "engine.onnx", hashlib.sha256(str(known).encode()).hexdigest())

    def load(self, engine, quickly=False):
        loaded = ScriptedEngine(self, {}, 0.0)
        loaded.milliseconds *= json.loads(engine.read_text())
        return loaded


class Stopwatch(Progress):
    """Notes when each trial ends, and at the last one where the processes listen."""

    def __init__(self):
        super().__init__()
        self.ends = []
        """The clock, and this process's CPU time, as each trial is recorded."""
        self.listening = set()

    def finished(self, line, standing):
        self.ends.append((time.monotonic(), time.process_time()))
        if standing.done == standing.total:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.listening = set(listening(family))

    def _write(self, line):
        if "Worker" in line:
            super()._write(line)


def prepare_environment(folder, workers):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), str(ROOT)])
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(f"simulated{number}" for number in range(workers))
    os.environ["TMPDIR"] = os.environ["TUNER_LOCK_DIR"] = str(folder)


def sweep(folder, workers, seed, build_seconds, spread, **settings):
    from tuner.settings.gathering import gather
    from tuner.sweep.run import run_sweep

    rig, problem = Rig(folder / f"seed{seed}"), search_spaces.sparse(seed)
    rig.script(knobs=dict(problem.space.choices), seed=seed, build_seconds=build_seconds, spread=spread, noise=0.01)
    os.environ.update(rig.environment)
    prepare_environment(folder, workers)
    BACKENDS["tensorrt"] = Registration("cluster:SleepingBackend", ("cluster",))
    settings |= {"model": rig.model, "tuningCacheFile": rig.cache, "backend": "tensorrt", "seed": seed}
    settings |= {"devices": list(range(workers)), "warmUp": 0, "duration": 0, "tuneBuildRoutes": "-.*=*"}
    watch = Stopwatch()
    summary = run_sweep(gather(settings, None), watch)
    assert watch.listening <= {"127.0.0.1"}, watch.listening
    return problem, summary, watch


def per_trial(watch):
    """Seconds of the clock and of the tuner's CPU, for each route after the default."""
    (first, first_cpu), (last, last_cpu) = watch.ends[0], watch.ends[-1]
    return (last - first) / (len(watch.ends) - 1), (last_cpu - first_cpu) / (len(watch.ends) - 1)


def throughput(folder, options):
    workers, started = options.workers or 16, time.monotonic()
    _, _, watch = sweep(folder, workers, 0, options.build_seconds, 0, tuningSearch="fast", maxTrials=options.max_trials)
    whole, (seconds, cpu), ideal = time.monotonic() - started, per_trial(watch), options.build_seconds / workers
    routes = len(watch.ends) - 1
    print(f"Simulated: {routes} routes after the default, {options.build_seconds} s a build, {workers} workers")
    print(f"search {routes * seconds:.1f} s, ideal {routes * ideal:.1f} s: {ideal / seconds:.1%} of ideal throughput")
    print(f"whole command {whole:.1f} s, of which {watch.ends[0][0] - started:.1f} s up to the default's result")
    print(f"CPU of the tuner's own process: {1000 * cpu:.0f} ms a trial; listening on {sorted(watch.listening)}")


def files(folder, options):
    from tests.tuner.execution.cluster import jobs
    from tuner.execution.cluster.entry import open_cluster
    from tuner.execution.cluster.request import ClusterRequest

    prepare_environment(folder, 1)
    model = jobs.file_set(folder / "in", {"model.onnx": os.urandom(options.megabytes * 10**6)})
    copying = jobs.job(jobs.copy, {model.folder: model}, paths=[model.folder])
    with closing(open_cluster(ClusterRequest((0,), None, set(), False), folder, Progress())) as executor:
        jobs.run(executor, jobs.job(jobs.echo))
        started = time.monotonic()
        outcome = jobs.run(executor, copying)
        ended = time.monotonic()
        executor.fetch(outcome, folder / "out")
        out, back = ended - started - outcome.seconds, time.monotonic() - ended
    print(f"over loopback: {options.megabytes / out:.0f} MB/s to a worker, {options.megabytes / back:.0f} MB/s back")


def interrupt(folder, options):
    workers = options.workers or 4
    prepare_environment(folder, workers)
    for stop in (signal.SIGINT, signal.SIGKILL):
        rig = Rig(folder / stop.name)
        rig.script({"build": "hang"})
        with rig.start(*rig.sweep(f"--devices={','.join(map(str, range(workers)))}")) as process:
            wait_until(lambda rig=rig: rig.log("hanging"))
            family = psutil.Process(process.pid).children(recursive=True)
            started = time.monotonic()
            process.send_signal(stop)
            process.wait()
            wait_until(lambda family=family: not any(map(runs, family)))
        print(f"{stop.name}: the tuner and all {len(family)} processes gone in {time.monotonic() - started:.2f} s")


def main():
    parts = {part.__name__: part for part in (throughput, files, interrupt)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--build-seconds", type=float, default=5)
    parser.add_argument("--max-trials", type=int)
    parser.add_argument("--megabytes", type=int, default=256)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](Path(folder), options)


if __name__ == "__main__":
    main()
