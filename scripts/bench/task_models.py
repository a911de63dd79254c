"""Fetch or export a decoder, a classifier, a voice and an LSTM, with samples: `task_models.py DIR [NAME ...]`.

Each gets DIR/NAME/model.onnx, samples/*.npz to tune on, and unseen/*.npz to score on. Run it in an environment of its
own, made with `pip install torch transformers onnx`. The voice also needs the `espeak-ng` program.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from task_texts import SPLITS, passages, reviews

DECODER = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PROMPT_TOKENS = (16, 24, 32, 40, 48, 56, 64, 20)
STEPS_PER_PASSAGE, MIN_CONTEXT = 40, 8
REVIEWS = 300
OPSET = 17

Sample = dict[str, np.ndarray]


def save(folder: Path, samples: Iterable[Sample]) -> None:
    folder.mkdir(exist_ok=True)
    for number, sample in enumerate(samples):
        np.savez(folder / f"{number}.npz", **sample)


def export(module, example: Sample, axes: dict[str, dict[int, str]], path: Path) -> None:
    """`axes` names the inputs, and then the outputs."""
    import torch

    names = {"input_names": list(example), "output_names": [name for name in axes if name not in example]}
    tensors = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(module.eval(), tensors, path, **names, dynamic_axes=axes, opset_version=OPSET, dynamo=False)


def with_cache(model):
    """GPT-2 as one graph for prefill and decode. Written out, since tracing the library's masks fixes their sizes."""
    import torch

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.transformer, self.lm_head = model.transformer, model.lm_head

        def forward(self, input_ids, attention_mask, position_ids, *past):
            body, heads = self.transformer, model.config.n_head
            hidden = body.wte(input_ids) + body.wpe(position_ids)
            places = torch.arange(attention_mask.shape[1])
            is_seen = (places <= places[past[0].shape[2] :, None]) & (attention_mask[:, None, None] != 0)
            bias = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)
            present = []
            for block, old_keys, old_values in zip(body.h, past[::2], past[1::2], strict=True):
                parts = block.attn.c_attn(block.ln_1(hidden)).split(model.config.n_embd, 2)
                queries, keys, values = (part.view(*part.shape[:2], heads, width).transpose(1, 2) for part in parts)
                keys, values = torch.cat((old_keys, keys), 2), torch.cat((old_values, values), 2)
                present += keys, values
                mixed = (queries @ keys.transpose(2, 3) / width**0.5 + bias).softmax(-1) @ values
                hidden = hidden + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
                hidden = hidden + block.mlp(block.ln_2(hidden))
            return self.lm_head(body.ln_f(hidden)), *present

    width = model.config.n_embd // model.config.n_head
    return Decoder().eval()


def distilgpt2(folder: Path) -> None:
    """Each passage gives one prefill, and decode steps that read its own next tokens."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    tokenizer, model = AutoTokenizer.from_pretrained(DECODER), AutoModelForCausalLM.from_pretrained(DECODER).eval()
    decoder, config = with_cache(model), model.config
    caches = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    empty = [np.zeros((1, config.n_head, 0, config.n_embd // config.n_head), np.float32)] * len(caches)

    def call(ids: np.ndarray, start: int, end: int, past: list[np.ndarray]) -> Sample:
        sample = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        sample["position_ids"] = np.arange(start, end)[None]
        return sample | {f"past_key_values.{name}": old[:, :, :start] for name, old in zip(caches, past, strict=True)}

    def calls(split: str) -> Iterator[Sample]:
        for text, prompt in zip(passages(split), PROMPT_TOKENS, strict=True):
            ids = np.array([tokenizer(text).input_ids], np.int64)
            logits, *present = decoder(*map(torch.from_numpy, call(ids, 0, ids.shape[1], empty).values()))
            torch.testing.assert_close(logits, model(torch.from_numpy(ids)).logits, atol=1e-2, rtol=0)
            yield call(ids, 0, prompt, empty)
            for at in np.linspace(MIN_CONTEXT, ids.shape[1] - 1, STEPS_PER_PASSAGE, dtype=int):
                yield call(ids, at, at + 1, [tensor.numpy() for tensor in present])

    for split in SPLITS:
        save(folder / split, calls(split))
    tokens = {0: "batch_size", 1: "sequence_length"}
    axes = dict.fromkeys(("input_ids", "position_ids", "logits"), tokens)
    axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
    axes |= {f"past_key_values.{name}": {0: "batch_size", 2: "past_sequence_length"} for name in caches}
    axes |= {f"present.{name}": {0: "batch_size", 2: "total_sequence_length"} for name in caches}
    past = [np.zeros((*empty[0].shape[:2], 3, empty[0].shape[3]), np.float32)] * len(caches)
    export(decoder, call(np.arange(5)[None], 3, 5, past), axes, folder / "model.onnx")


def distilbert_sst2(folder: Path) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer, names = AutoTokenizer.from_pretrained(CLASSIFIER), ("input_ids", "attention_mask")
    for split in SPLITS:
        encoded = map(tokenizer, reviews(split, REVIEWS))
        save(folder / split, ({name: np.array([tokens[name]], np.int64) for name in names} for tokens in encoded))
    model = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER, attn_implementation="eager")
    # Padded, so that the trace keeps the mask.
    example = tokenizer(["good", "not good at all"], padding=True)
    axes = dict.fromkeys(names, {0: "batch_size", 1: "sequence_length"}) | {"logits": {0: "batch_size"}}  # noqa: RUF024
    export(model, {name: np.array(example[name], np.int64) for name in names}, axes, folder / "model.onnx")


def phonemes(sentence: str, voice: str) -> str:
    """espeak-ng drops punctuation, which Piper's voices read, so each clause is spelt by itself."""
    spelt = []
    for clause, mark in re.findall(r"([^,.:;]+)([,.:;])", sentence):
        command = ["espeak-ng", "-q", "--ipa", "-v", voice]
        ipa = subprocess.run(command, input=clause, encoding="utf-8", stdout=subprocess.PIPE, check=True).stdout
        spelt.append(" ".join(ipa.split()) + mark)
    return unicodedata.normalize("NFD", " ".join(spelt))


def piper(folder: Path) -> None:
    """The voice as it is published, with its noise on. A sample is the first sentence of a passage."""
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(VOICES, VOICE), folder / "model.onnx")
    config = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes())
    table = config["phoneme_id_map"]
    scales = np.array([config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")], np.float32)

    def sample(passage: str) -> Sample:
        spelt = phonemes(passage.partition(". ")[0] + ".", config["espeak"]["voice"])
        ids = [number for symbol in f"^{spelt}" for number in (*table[symbol], *table["_"])] + table["$"]
        return {"input": np.array([ids], np.int64), "input_lengths": np.array([len(ids)], np.int64), "scales": scales}

    for split in SPLITS:
        save(folder / split, map(sample, passages(split)))


def lstm(folder: Path) -> None:
    """Two layers of 512 and a head, as in a small acoustic model. Weights and inputs are seeded, not trained."""
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[frames,1,80] x) => (float[frames,1,40] y) <int64[1] one = {1}> {
            a = LSTM<hidden_size=512>(x, w0, r0, b0)  b = Squeeze(a, one)
            c = LSTM<hidden_size=512>(b, w1, r1, b1)  d = Squeeze(c, one)  y = MatMul(d, head) }""")
    random = np.random.default_rng(0)
    shapes = {"w0": (1, 2048, 80), "b0": (1, 4096), "b1": (1, 4096), "head": (512, 40)}
    for name, shape in (shapes | dict.fromkeys(("r0", "w1", "r1"), (1, 2048, 512))).items():
        weight = random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx")
    for split in SPLITS:
        save(folder / split, ({"x": random.standard_normal((50, 1, 80), np.float32)} for _ in range(64)))


MODELS = {"distilgpt2": distilgpt2, "distilbert-sst-2": distilbert_sst2, "piper": piper, "lstm": lstm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; by default, all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in arguments.names or MODELS:
        (arguments.folder / name).mkdir(parents=True, exist_ok=True)
        MODELS[name](arguments.folder / name)


if __name__ == "__main__":
    main()
