"""Download all-MiniLM-L6-v2 and tokenise eight passages for it: `demo_model.py DIR`.

Writes DIR/model.onnx and DIR/samples/*.npz, each of 128 tokens with no padding.
"""

import argparse
import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from tuner.core.files import replacing

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PASSAGES = Path(__file__).with_name("demo_passages.txt")
TOKENS = 128


def download(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return Path(hf_hub_download(REPOSITORY, name))


def write_samples(tokenizer_file: Path, folder: Path) -> None:
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(tokenizer_file)).compile()
    folder.mkdir(parents=True, exist_ok=True)
    for number, passage in enumerate(PASSAGES.read_text(encoding="utf-8").split("\n\n")):
        tokens = tokenizer.encode(passage, padding=None, truncation=Truncation(max_length=TOKENS))
        if len(tokens.ids) != TOKENS:
            raise ValueError(f"passage {number} has {len(tokens.ids)} tokens, not {TOKENS}")
        columns = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        np.savez(folder / f"{number}.npz", **{name: np.array([row], np.int64) for name, row in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        write_samples(download("tokenizer.json"), folder / "samples")
        model = download("onnx/model.onnx")
        with replacing(folder / "model.onnx") as partial:
            shutil.copyfile(model, partial)
    # No network, no package, no space: the caller needs one line and an exit code, whichever it was.
    except Exception as error:
        sys.exit(f"Cannot fetch {REPOSITORY}: {' '.join(str(error).split())[:200]}")


if __name__ == "__main__":
    main()
