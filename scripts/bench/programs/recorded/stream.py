"""Filter streams of frames with a model that has a state: stream.py MODEL_FOLDER FIRST_SEED STREAMS STEPS

It prints a line of JSON for each stream, with its last output.
"""

import json
import sys
import time

import numpy as np
import onnxruntime

folder, first, streams, steps = sys.argv[1], *map(int, sys.argv[2:])
session = onnxruntime.InferenceSession(f"{folder}/filter.onnx")
for seed in range(first, first + streams):
    started = time.perf_counter()
    state = np.zeros((1, 512), np.float32)
    for frame in np.random.default_rng(seed).standard_normal((steps, 1, 64), np.float32):
        output, state = session.run(None, {"x": frame, "state": state})
    print(json.dumps({"last": output[0].tolist(), "seconds": time.perf_counter() - started}), flush=True)
