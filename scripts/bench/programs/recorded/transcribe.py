"""Transcribe clips with Whisper, through Optimum: transcribe.py MODEL_FOLDER CLIP...

It prints a line of JSON for each clip.
"""

import json
import sys
import time

import soundfile
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor

folder, *clips = sys.argv[1:]
processor = AutoProcessor.from_pretrained(folder)
model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)
for clip in clips:
    audio, rate = soundfile.read(clip)
    started = time.perf_counter()
    features = processor(audio, sampling_rate=rate, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=100)
    text = processor.batch_decode(tokens, skip_special_tokens=True)[0]
    seconds = time.perf_counter() - started
    print(json.dumps({"clip": clip, "text": text, "tokens": tokens.shape[1], "seconds": seconds}), flush=True)
