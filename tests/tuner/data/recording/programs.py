"""Two small models, and programs that run them and know nothing of the tuner."""

import subprocess
import sys

import numpy as np
import onnx
from onnx import numpy_helper

from tuner.data.recording.program import record

WIDTH, VOCABULARY = 32, 40

OPEN = """
import sys
import numpy as np
import onnxruntime as ort

options = ort.SessionOptions()
options.intra_op_num_threads = 1
encoder = ort.InferenceSession(sys.argv[1] + "/encoder.onnx", options)
decoder = ort.InferenceSession(sys.argv[1] + "/decoder.onnx", options)

def sound(seed):
    return np.random.default_rng(seed).standard_normal((1, 3 + seed % 4, 32), np.float32)

def transcribe(seed, steps=4):
    [hidden] = encoder.run(None, {"sound": sound(seed)})
    past, tokens = np.zeros((1, 0, 32), np.float32), [1]
    for _ in range(steps):
        logits, past = decoder.run(None, {"token": np.array([tokens[-1:]]), "hidden": hidden, "past": past})
        tokens.append(int(logits.argmax()))
    return tokens
"""
TRANSCRIBE = OPEN + "for seed in range(int(sys.argv[2])):\n    print(transcribe(seed))\n"


def save(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_models(folder):
    """A speech model in small: the decoder reads the encoder's output, and a cache of its own."""
    chance = np.random.default_rng(0)

    def weight(rows=WIDTH, columns=WIDTH):
        return chance.standard_normal((rows, columns), np.float32) / np.float32(WIDTH**0.5)

    encoder = """encoder (float[1,frames,32] sound) => (float[1,frames,32] hidden) {
        mixed = MatMul(sound, w)  hidden = Tanh(mixed)
    }"""
    decoder = """decoder (int64[1,1] token, float[1,frames,32] hidden, float[1,length,32] past)
        => (float[1,1,40] logits, float[1,longer,32] present) {
        embedded = Gather(table, token)  new = MatMul(embedded, w)  present = Concat<axis=1>(past, new)
        heard = ReduceMean<axes=[1]>(hidden)  said = ReduceMean<axes=[1]>(present)
        both = Add(heard, said)  logits = MatMul(both, head)
    }"""
    save(folder / "encoder.onnx", encoder, w=weight())
    save(folder / "decoder.onnx", decoder, table=4 * weight(VOCABULARY), w=weight(), head=3 * weight(WIDTH, VOCABULARY))
    (folder / "vocabulary.json").write_text('["a", "b"]')
    return folder


def record_program(code, folder, *arguments, max_bytes=1 << 30):
    assert record([sys.executable, "-c", code, *map(str, arguments)], folder, max_bytes) == 0
    return folder


def run_program(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
