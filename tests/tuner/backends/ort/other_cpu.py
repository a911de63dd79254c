"""Runs engines in a process of its own, which valgrind can give another CPU: `python other_cpu.py FOLDER`.

Each NAME.onnx there runs on NAME.npz in a plain session, and through NAME.py where there is one. The first outputs go
to outputs.npz, and errors to the standard output, as JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort


def plain(engine, inputs):
    return ort.InferenceSession(engine).run(None, inputs)[0]


def snippet(engine, inputs):
    scope = {}
    exec(engine.with_suffix(".py").read_text(), scope)
    if "session" in scope:
        return scope["session"].run(None, inputs)[0]
    return next(iter(scope["run"](inputs).values()))


def main(folder):
    outputs, errors = {}, {}
    for engine in folder.glob("*.onnx"):
        inputs = dict(np.load(engine.with_suffix(".npz")))
        for way in (plain, snippet) if engine.with_suffix(".py").exists() else (plain,):
            try:
                outputs[f"{engine.stem} {way.__name__}"] = way(engine, inputs)
            except Exception as error:
                errors[f"{engine.stem} {way.__name__}"] = str(error)
    np.savez(folder / "outputs.npz", **outputs)
    print(json.dumps(errors))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
