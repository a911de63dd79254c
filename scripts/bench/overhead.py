"""The tuner's own costs, each beside the start of a bare Python: python -m scripts.bench.overhead"""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from tests.standins.rig import ROOT, Rig, on, wait_until

TUNER = str(Path(sys.executable).with_name("tuner"))
KNOB_LIST = ROOT / "tuner/backends/trt/knobs-11.3.json"
REPEATS = 5


def seconds_to_run(*command: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(REPEATS))


def seconds_per_trial(process: "subprocess.Popen[str]") -> float:
    """The mean gap between progress lines, which holds all that the parent and the workers do for a trial."""
    with process:
        assert process.stderr
        stamps = [time.perf_counter() for line in process.stderr if line.startswith("trial")]
    assert process.returncode == 0
    return statistics.fmean(later - earlier for earlier, later in pairwise(stamps))


def scripted_trial(folder: Path) -> float:
    rig = Rig(folder)
    rig.script(knobs={f"-k{n}": ["off", "on"] for n in range(200)})
    return seconds_per_trial(rig.start(*rig.sweep("--tuneBuildRoutes=-.*=*")))


def real_trial(folder: Path) -> float:
    words = Rig(folder).sweep("--backend=onnxruntime", "--tuningSearch=full", "--maxTrials=30")
    return seconds_per_trial(
        subprocess.Popen([TUNER, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    )


def seconds_to_stop(folder: Path) -> float:
    rig = Rig(folder)
    rig.script(on("-a", build="hang"))
    with rig.start(*rig.sweep("--tuneBuildRoutes=-.*=*")) as tuner:
        wait_until(lambda: rig.log("hanging"))
        started = time.perf_counter()
        tuner.send_signal(signal.SIGINT)
        tuner.communicate()
    assert tuner.returncode == 130
    return time.perf_counter() - started


def main() -> None:
    dry_run = (TUNER, "run", "--dryRun", f"--knobFile={KNOB_LIST}", "--tuneBuildRoutes=-.*=*")
    python = seconds_to_run(sys.executable, "-c", "pass")
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            ("A trial on a stand-in whose builds and runs cost nothing", scripted_trial(Path(folder, "a")), 0.1),
            ("A whole trial of a one-node model on ONNX Runtime", real_trial(Path(folder, "b")), 0.1),
            ("`tuner --help`", seconds_to_run(TUNER, "--help"), 0.3),
            ("`--dryRun` of `-.*=*`, `fast`", seconds_to_run(*dry_run), 1),
            ("`--dryRun` of `-.*=*`, `full`", seconds_to_run(*dry_run, "--tuningSearch=full"), 1),
            ("Ctrl-C during a build that hangs", seconds_to_stop(Path(folder, "c")), 2),
        ]
    print(f"Python starts in {python * 1000:.0f} ms.\n\n| | Time | Python starts | Target |\n|---|---|---|---|")
    for name, seconds, target in rows:
        print(f"| {name} | {seconds * 1000:.0f} ms | {seconds / python:.1f}× | {target * 1000:,.0f} ms |")
    sys.exit(any(seconds > target for _, seconds, target in rows))


if __name__ == "__main__":
    main()
