"""Export models as Optimum's users do, with samples: `optimum_models.py DIR [NAME ...]`.

Each gets DIR/NAME/model.onnx, samples/*.npz to tune on, and unseen/*.npz to score on. Both are drawn from one source,
so the unseen ones are fresh inputs of the same kind. Run it in an environment of its own, made with
`pip install torch timm accelerate 'optimum-onnx[onnxruntime]' scikit-image scikit-learn soundfile`. Whisper also needs
the `espeak-ng` program.

The text is Python's reference manual, as `pydoc_data` ships it. The pictures are random crops of the sample
photographs of scikit-image and scikit-learn. The speech is espeak-ng reading the passages of `task_texts.py`.
"""

import argparse
import io
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from task_models import DECODER, Sample, save
from task_texts import SPLITS, passages

sys.path.insert(0, str(Path(__file__).parents[1]))

SPEECH_RATE = 16_000


def export(repository: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=task, do_validation=False)


def manual_passages(words: int) -> list[str]:
    """The manual's prose, cut into passages that share no paragraph, in a fixed random order."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = [paragraph for paragraph in paragraphs if not paragraph.startswith((" ", "+")) and len(paragraph) > 80]
    found, current = [], []
    for paragraph in prose:
        current += paragraph.split()
        if len(current) >= words:
            found.append(" ".join(current))
            current = []
    random.Random(0).shuffle(found)
    return found


def crops(count: int, width: int, height: int, seed: int) -> Iterator[np.ndarray]:
    from export_resnet import DEVIATION, MEAN, photographs
    from PIL import Image, ImageOps

    draw = random.Random(seed)
    pictures = [Image.fromarray(each).convert("RGB") for each in photographs()]
    for _ in range(count):
        picture = draw.choice(pictures)
        share = draw.uniform(0.6, 1)
        left, top = (draw.uniform(0, 1 - share) * side for side in picture.size)
        crop = picture.crop((left, top, left + share * picture.width, top + share * picture.height))
        if draw.random() < 0.5:
            crop = ImageOps.mirror(crop)
        pixels = np.asarray(ImageOps.fit(crop, (width, height))) / 255
        yield np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None], np.float32)


def save_crops(folder: Path, count: int, width: int, height: int) -> None:
    for seed, split in enumerate(SPLITS):
        save(folder / split, ({"pixel_values": crop} for crop in crops(count, width, height, seed)))


def minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    (folder / "model.onnx").write_bytes(Path(hf_hub_download(repository, "onnx/model.onnx")).read_bytes())
    tokenizer = AutoTokenizer.from_pretrained(repository)
    samples = []
    for text in manual_passages(words=80):
        tokens = tokenizer(text, truncation=True, max_length=128, padding=False)
        samples.append({name: np.array([row], np.int64) for name, row in tokens.items()})
    save(folder / "samples", samples[:64])
    save(folder / "unseen", samples[64:])


def resnet50(folder: Path) -> None:
    export("microsoft/resnet-50", "image-classification", folder)
    save_crops(folder, 64, 224, 224)


def detr(folder: Path) -> None:
    export("facebook/detr-resnet-50", "object-detection", folder)
    save_crops(folder, 64, 448, 320)


def dinov2(folder: Path) -> None:
    export("facebook/dinov2-small", "feature-extraction", folder)
    save_crops(folder, 16, 224, 224)


def decoder_call(session, ids: np.ndarray, start: int, end: int, past: Sequence[np.ndarray] = ()) -> Sample:
    """The inputs that read these tokens, on as much of the caches as comes before them."""
    sample = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
    sample["position_ids"] = np.arange(start, end)[None]
    caches = [each for each in session.get_inputs() if each.name.startswith("past")]
    past = past or [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches]
    return sample | {each.name: np.ascontiguousarray(old[:, :, :start]) for each, old in zip(caches, past, strict=True)}


def smollm2(folder: Path) -> None:
    """Each passage gives one prefill, and decode steps that read its own next tokens."""
    import onnxruntime
    from transformers import AutoTokenizer

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export(repository, "text-generation-with-past", folder)
    tokenizer = AutoTokenizer.from_pretrained(repository)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def calls(texts: list[str]) -> Iterator[Sample]:
        for text in texts:
            ids = np.array([tokenizer(text).input_ids], np.int64)
            _, *present = session.run(None, decoder_call(session, ids, 0, ids.shape[1]))
            yield decoder_call(session, ids, 0, 24)
            for at in np.linspace(24, min(80, ids.shape[1] - 1), 7, dtype=int):
                yield decoder_call(session, ids, at, at + 1, present)

    texts = manual_passages(words=80)
    save(folder / "samples", calls(texts[:8]))
    save(folder / "unseen", calls(texts[8:24]))


def distilgpt2_steps(folder: Path) -> None:
    """The decoder of `task_models.py`, which must be there, with enough decode steps to bound top1 at 0.03."""
    import onnxruntime
    from transformers import AutoTokenizer

    (folder / "model.onnx").unlink(missing_ok=True)
    (folder / "model.onnx").hardlink_to(folder.with_name("distilgpt2") / "model.onnx")
    tokenizer = AutoTokenizer.from_pretrained(DECODER)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def calls(texts: list[str]) -> Iterator[Sample]:
        for text in texts:
            ids = np.array([tokenizer(text).input_ids[:40]], np.int64)
            present = session.run(None, decoder_call(session, ids, 0, ids.shape[1]))[1:]
            for at in range(8, ids.shape[1]):
                yield decoder_call(session, ids, at, at + 1, present)

    texts = manual_passages(words=80)
    save(folder / "samples", calls(texts[:24]))
    save(folder / "unseen", calls(texts[24:48]))


def speak(sentence: str) -> np.ndarray:
    import soundfile
    from scipy.signal import resample_poly

    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout"]
    spoken = subprocess.run(command, input=sentence.encode(), stdout=subprocess.PIPE, check=True).stdout
    audio, rate = soundfile.read(io.BytesIO(spoken))
    return resample_poly(audio, SPEECH_RATE, rate)


def whisper(folder: Path) -> None:
    """Optimum's folder, with clips and their text. The encoder and the decoder also get a folder of samples each."""
    import onnxruntime
    import soundfile
    from transformers import AutoProcessor

    repository = "openai/whisper-tiny"
    export(repository, "automatic-speech-recognition-with-past", folder)
    processor = AutoProcessor.from_pretrained(repository)
    processor.tokenizer.set_prefix_tokens("en", "transcribe", predict_timestamps=False)
    encoder_folder, decoder_folder = (folder.with_name(f"whisper-{part}") for part in ("encoder", "decoder"))
    for part, name in ((encoder_folder, "encoder_model.onnx"), (decoder_folder, "decoder_model_merged.onnx")):
        part.mkdir(exist_ok=True)
        (part / "model.onnx").write_bytes((folder / name).read_bytes())
    encoder = onnxruntime.InferenceSession(encoder_folder / "model.onnx")
    decoder = onnxruntime.InferenceSession(decoder_folder / "model.onnx")
    caches = [each.name for each in decoder.get_inputs() if each.name.startswith("past")]
    presents = [name.replace("past_key_values", "present") for name in caches]

    def decoder_calls(features: Sample, sentence: str) -> Iterator[Sample]:
        ids = np.array([processor.tokenizer(" " + sentence).input_ids], np.int64)
        shared = {"encoder_hidden_states": encoder.run(None, features)[0]}

        def call(start: int, end: int, past: dict[str, np.ndarray]) -> Sample:
            sample = {"input_ids": ids[:, start:end], "use_cache_branch": np.array([start > 0])}
            sample["cache_position"] = np.arange(start, end)
            for name, cache in past.items():
                sample[name] = cache[:, :, :start] if ".decoder." in name else cache
            return {each.name: (shared | sample)[each.name] for each in decoder.get_inputs()}

        empty = dict.fromkeys(caches, np.zeros((1, 6, 0, 64), np.float32))
        past = dict(zip(caches, decoder.run(presents, call(0, ids.shape[1], empty)), strict=True))
        for at in np.linspace(4, ids.shape[1] - 1, 3, dtype=int):
            yield call(at, at + 1, past)

    for split in SPLITS:
        clips = folder.with_name("whisper-clips") / split
        clips.mkdir(parents=True, exist_ok=True)
        sentences = re.split(r"(?<=\.) ", " ".join(passages(split)))
        features = []
        for number, sentence in enumerate(sentences):
            audio = speak(sentence)
            soundfile.write(clips / f"{number}.wav", audio, SPEECH_RATE)
            (clips / f"{number}.txt").write_text(sentence, encoding="utf-8")
            heard = processor(audio, sampling_rate=SPEECH_RATE, return_tensors="np")
            features.append({"input_features": heard.input_features})
        save(encoder_folder / split, features[:16])
        calls = (call for pair in zip(features[:8], sentences, strict=False) for call in decoder_calls(*pair))
        save(decoder_folder / split, calls)


def t5(folder: Path) -> None:
    """The encoder alone, as it is used to embed a prompt."""
    import torch
    from transformers import AutoTokenizer, T5EncoderModel

    repository = "google/flan-t5-small"
    tokenizer, encoder = AutoTokenizer.from_pretrained(repository), T5EncoderModel.from_pretrained(repository)
    samples = []
    for text in manual_passages(words=80)[:96]:
        samples.append(dict(tokenizer(text, truncation=True, max_length=96, return_tensors="np")))
    names = list(samples[0])
    axes = {name: {0: "batch", 1: "tokens"} for name in (*names, "last_hidden_state")}
    example = tuple(map(torch.from_numpy, samples[0].values()))
    naming = {"input_names": names, "output_names": ["last_hidden_state"], "dynamic_axes": axes}
    torch.onnx.export(encoder.eval(), example, folder / "model.onnx", dynamo=False, **naming)
    save(folder / "samples", samples[:32])
    save(folder / "unseen", samples[32:])


def wav2vec2(folder: Path) -> None:
    """Each sample is the first second and a half of a spoken passage."""
    export("facebook/wav2vec2-base-960h", "automatic-speech-recognition", folder)
    samples = []
    for text in manual_passages(words=80)[:40]:
        audio = speak(" ".join(text.split()[:12]))[: 3 * SPEECH_RATE // 2]
        samples.append({"input_values": ((audio - audio.mean()) / audio.std())[None].astype(np.float32)})
    save(folder / "samples", samples[:16])
    save(folder / "unseen", samples[16:])


def vit(folder: Path) -> None:
    export("google/vit-base-patch16-224", "image-classification", folder)
    save_crops(folder, 32, 224, 224)


def squad(folder: Path) -> None:
    """Each sample asks a passage what it says of its own longest word."""
    from transformers import AutoTokenizer

    repository = "distilbert/distilbert-base-cased-distilled-squad"
    export(repository, "question-answering", folder)
    tokenizer = AutoTokenizer.from_pretrained(repository)
    samples = []
    for text in manual_passages(words=80)[:160]:
        word = max(re.findall(r"[a-z]+", text), key=len)
        tokens = tokenizer(f"What does it say of {word}?", text, truncation=True, max_length=128, return_tensors="np")
        samples.append({name: tokens[name] for name in ("input_ids", "attention_mask")})
    save(folder / "samples", samples[:64])
    save(folder / "unseen", samples[64:])


MODELS = {each.__name__: each for each in (minilm, resnet50, detr, smollm2, whisper, dinov2, t5, wav2vec2, vit, squad)}
MODELS["distilgpt2-steps"] = distilgpt2_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; by default, all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in arguments.names or MODELS:
        (arguments.folder / name).mkdir(parents=True, exist_ok=True)
        MODELS[name](arguments.folder / name)


if __name__ == "__main__":
    main()
