"""An engine of SmolLM2 beside onnxruntime-genai's int8 build: `genai.py DIR/smollm2 GENAI ENGINE ...`.

DIR comes from `optimum_models.py`, and an ENGINE from `tuner run --saveEngine`. GENAI is made in an environment of its
own, with `pip install onnxruntime-genai onnx-ir torch transformers`:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int8 -e cpu -o GENAI

All run in plain sessions, which take a cache and give a longer one. genai's own loop also keeps both in one buffer,
which is another way to call a model. Perplexity is on passages of Python's manual that no sample holds.
"""

import argparse
import os
import random
import time
from pathlib import Path

import numpy as np
from models import seconds
from optimum_models import decoder_call, manual_passages
from scipy.special import logsumexp

CONTEXTS = (32, 1000)
SCORED_TOKENS = 2000
FIRST_UNSEEN_PASSAGE = 24


def call(session, reference, ids: np.ndarray, start: int, end: int, past=()) -> dict:
    """genai's build takes no positions, and names no size of a head."""
    inputs = decoder_call(reference, ids, start, end, past)
    return {each.name: inputs[each.name] for each in session.get_inputs()}


def perplexity(session, reference, texts: np.ndarray) -> float:
    surprises = []
    for ids in texts:
        (logits,) = session.run(["logits"], call(session, reference, ids[None], 0, len(ids)))
        for row, token in zip(logits[0, :-1], ids[1:], strict=True):
            surprises.append(logsumexp(row) - row[token])
    return float(np.exp(np.mean(surprises, dtype=float)))


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("genai", type=Path)
    parser.add_argument("engines", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each context")
    given = parser.parse_args()
    paths = {"float32": given.folder / "model.onnx", "genai": given.genai / "model.onnx"}
    paths |= {str(path): path for path in given.engines}
    sessions = {name: onnxruntime.InferenceSession(path) for name, path in paths.items()}
    reference = sessions["float32"]
    tokenizer = Tokenizer.from_file(str(given.folder / "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(" ".join(manual_passages(words=80)[FIRST_UNSEEN_PASSAGE:])).ids, np.int64)

    print("| Context | Model | Step | Speed-up | Against genai | Perplexity |", "|---" * 6 + "|", sep="\n")
    for context in CONTEXTS:
        _, *past = reference.run(None, decoder_call(reference, tokens[None], 0, context))
        step = tokens[None], context, context + 1, past
        steps = {name: call(session, reference, *step) for name, session in sessions.items()}
        times = {name: [] for name in sessions}
        ends = time.perf_counter() + given.seconds
        while time.perf_counter() < ends:
            for name in random.sample(list(sessions), len(sessions)):
                times[name].append(seconds(sessions[name], [steps[name]], "latency"))
        texts = tokens[: SCORED_TOKENS // context * context].reshape(-1, context)
        perplexities = {}
        for name, session in sessions.items():
            perplexities[name] = perplexity(session, reference, texts)
            ratios = " | ".join(
                f"{np.median(np.divide(times[base], times[name])):.2f}×" for base in ("float32", "genai")
            )
            score = f"{perplexities[name]:.2f} ({perplexities[name] / perplexities['float32'] - 1:+.2%})"
            print(f"| {context} | {name} | {np.median(times[name]) * 1e3:.1f} ms | {ratios} | {score} |", flush=True)


if __name__ == "__main__":
    main()
