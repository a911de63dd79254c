"""Record a program, tune the recording, and score the same program on the tuned folder with unseen inputs.

`whisper` and `smollm2` need the folder that `optimum_models.py` fills, and --python with Optimum.
Every figure comes from the programs' own output or from plain ONNX Runtime, and none from the tuner's judging.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from task_texts import passages

PROGRAMS = Path(__file__).parent / "programs" / "recorded"
NEW_TOKENS = 24
STREAM_EPSILON = 1e-3


class Bench:
    def __init__(self, given: argparse.Namespace, work: Path) -> None:
        self.given, self.calls, self.tuned, self.work = given, work / "calls", work / "tuned", work

    def program(self, name: str, *arguments: object, record: Path | None = None) -> list[dict]:
        command = [self.given.python, PROGRAMS / name, *arguments]
        if record:
            command = [sys.executable, "-m", "tuner", "record", "--out", record, "--", *command]
        ran = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if ran.returncode:
            sys.exit(ran.stderr)
        for line in ran.stderr.splitlines():
            if line.startswith("tuner record:"):
                print(line, flush=True)
        return [json.loads(line) for line in ran.stdout.splitlines()]

    def record(self, name: str, *arguments: object) -> list[dict]:
        recorded = self.program(name, *arguments, record=self.calls)
        size = sum(path.stat().st_size for path in self.calls.rglob("*") if path.is_file())
        print(f"recorded {len(recorded)} requests in {size / 1e6:.1f} MB", flush=True)
        if not self.given.no_slowdown:
            plain = self.program(name, *arguments) + self.program(name, *arguments)[1:]
            both = recorded + self.program(name, *arguments, record=self.work / "again")[1:]
            print(f"recording slows the program by {time_ratio(both, plain) - 1:.1%}", flush=True)
        if self.given.record_only:
            sys.exit()
        return recorded

    def tune(self, *flags: str) -> dict:
        command = [sys.executable, "-m", "tuner", "run", "--recording", self.calls, "--tunePrecision", "--json"]
        command += ["--backend=onnxruntime", "--saveEngine", self.tuned, f"--tuningTimeOut={self.given.seconds}"]
        summary = json.loads(run_with_progress(list(map(str, [*command, *flags])), self.work))
        for key in ("verdict", "speedup", "changes", "algorithm", "epsilon", "loss_bound", "pace", "default_pace"):
            print(f"tuner's {key}: {summary[key]}", flush=True)
        subprocess.run([sys.executable, "-m", "tuner", "report", summary["cache"]], cwd=self.work, check=False)
        return summary

    def compare(self, name: str, original: Path, *arguments: object) -> tuple[list[dict], list[dict]]:
        """In the order ABBA, which cancels a steady drift."""
        folders = original, self.tuned, self.tuned, original
        before, after, after_again, before_again = (self.program(name, folder, *arguments) for folder in folders)
        both = before + before_again[1:], after + after_again[1:]
        mean_ms = [1000 * np.mean([each["seconds"] for each in runs[1:]]) for runs in both]
        print(f"a request takes {mean_ms[0]:.0f} ms, tuned {mean_ms[1]:.0f} ms")
        print(f"the program is {time_ratio(*both):.2f}× as fast on the tuned folder", flush=True)
        return before, after


def run_with_progress(command: list[str], folder: Path) -> str:
    """Gives its output. Its progress lines are printed as they come, each with the seconds since the start."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(command, cwd=folder, stdout=output, stderr=subprocess.PIPE, text=True) as sweep:
            for line in sweep.stderr or ():
                print(f"{time.monotonic() - started:4.0f} s  {line}", end="", flush=True)
        print(f"the sweep took {time.monotonic() - started:.0f} s, and ended with code {sweep.returncode}", flush=True)
        output.seek(0)
        return output.read() or sys.exit("It gave no summary.")


def time_ratio(ours: list[dict], theirs: list[dict]) -> float:
    """The first request also warms up."""
    return sum(each["seconds"] for each in ours[1:]) / sum(each["seconds"] for each in theirs[1:])


def whisper(bench: Bench) -> None:
    original, clips = bench.given.models / "whisper", bench.given.models / "whisper-clips"
    recorded = bench.record("transcribe.py", original, *sorted((clips / "samples").glob("*.wav"))[:12])
    print(f"they hold {sum(each['tokens'] for each in recorded)} tokens", flush=True)
    bench.tune()
    before, after = bench.compare("transcribe.py", original, *sorted((clips / "unseen").glob("*.wav")))
    print(f"word error rate on {len(after)} unseen clips: {word_errors(before):.2%}, tuned {word_errors(after):.2%}")


def word_errors(transcripts: list[dict]) -> float:
    errors = count = 0
    for each in transcripts:
        texts = Path(each["clip"]).with_suffix(".txt").read_text(), each["text"]
        spoken, heard = (re.findall(r"[a-z0-9']+", text.lower()) for text in texts)
        distances = list(range(len(heard) + 1))
        for row, word in enumerate(spoken, 1):
            above, distances = distances, [row]
            for column, other in enumerate(heard):
                distances.append(min(above[column] + (word != other), above[column + 1] + 1, distances[-1] + 1))
        errors += distances[-1]
        count += len(spoken)
    return errors / count


def smollm2(bench: Bench) -> None:
    original = bench.given.models / "smollm2"
    bench.record("chat.py", original, prompts("samples", bench.work), NEW_TOKENS)
    summary = bench.tune()
    _, answers = bench.compare("chat.py", original, prompts("unseen", bench.work), NEW_TOKENS)
    truth, tuned = (log_probabilities(folder / "model.onnx", answers) for folder in (original, bench.tuned))
    divergence = (np.exp(truth) * (truth - tuned)).sum(axis=-1).mean()
    print(f"KL on {len(truth)} unseen tokens, each model on its own cache: {divergence:.4f} (ε {summary['epsilon']})")


def prompts(split: str, folder: Path) -> Path:
    sentences = [text.split(". ")[place] for place in (0, 1) for text in passages(split)]
    lines = [f"Tell me more about this: {sentence}." for sentence in sentences[:12]]
    (folder / split).write_text("\n".join(lines))
    return folder / split


def log_probabilities(model: Path, answers: list[dict]) -> np.ndarray:
    """Of each token that was generated, step by step."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    caches = [each for each in session.get_inputs() if each.name.startswith("past")]
    rows = []
    for answer in answers:
        tokens, start = np.array([answer["tokens"]]), 0
        past = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches]
        for end in range(answer["prompt"], tokens.shape[1]):
            inputs = {each.name: array for each, array in zip(caches, past, strict=True)}
            inputs["input_ids"], inputs["position_ids"] = tokens[:, start:end], np.arange(start, end)[None]
            logits, *past = session.run(None, inputs | {"attention_mask": np.ones((1, end), np.int64)})
            rows.append(logits[0, -1] - np.logaddexp.reduce(logits[0, -1].astype(np.float64)))
            start = end
    return np.array(rows)


def stream(bench: Bench) -> None:
    original = write_filter(bench.work / "model")
    bench.record("stream.py", original, 0, 12, 600)
    bench.tune("--accuracyAlgorithm=cos", f"--accuracyThreshold={STREAM_EPSILON}")
    before, after = (
        np.array([each["last"] for each in run]) for run in bench.compare("stream.py", original, 100, 20, 3000)
    )
    losses = 1 - (before * after).sum(axis=1) / np.linalg.norm(before, axis=1) / np.linalg.norm(after, axis=1)
    print(f"worst cos at the end of 20 unseen streams of 3,000 steps: {losses.max():.2e} (ε {STREAM_EPSILON})")


def write_filter(folder: Path) -> Path:
    """Its state fades slowly, so an error in the recurrent product adds up, and one in the head does not."""
    chance = np.random.default_rng(0)
    sizes = {"w": (64, 512), "up": (512, 1024), "down": (1024, 64)}
    weights = {name: chance.standard_normal(size) / size[0] ** 0.5 for name, size in sizes.items()}
    weights["u"] = 0.995 * np.linalg.qr(chance.standard_normal((512, 512)))[0]
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 19]>
        filter (float[1,64] x, float[1,512] state) => (float[1,64] y, float[1,512] next_state) {
            kept = MatMul(state, u)  heard = MatMul(x, w)  next_state = Add(kept, heard)
            wide = MatMul(next_state, up)  active = Relu(wide)  y = MatMul(active, down)
        }""")
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), name))
    folder.mkdir()
    onnx.save(model, folder / "filter.onnx")
    return folder


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cases = {case.__name__: case for case in (whisper, smollm2, stream)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--models", type=lambda text: Path(text).absolute(), default=Path.cwd())
    parser.add_argument("--python", default=sys.executable, help="the programs' interpreter")
    parser.add_argument("--seconds", type=float, default=180, help="for the sweep")
    parser.add_argument("--no-slowdown", action="store_true", help="skip the runs that show what recording costs")
    parser.add_argument("--record-only", action="store_true", help="stop after those runs")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the recording, cache and tuned folder in here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if given.keep:
            given.keep.mkdir(parents=True, exist_ok=True)
            work = tempfile.mkdtemp(prefix=f"{given.case}-", dir=given.keep.absolute())
            print(f"the files are kept in {work}", flush=True)
        cases[given.case](Bench(given, Path(work)))


if __name__ == "__main__":
    main()
