"""Answer each line of a file with a chat model, through Optimum: chat.py MODEL_FOLDER PROMPTS NEW_TOKENS

It prints a line of JSON for each prompt.
"""

import json
import sys
import time
from pathlib import Path

from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

folder, prompts, new_tokens = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = ORTModelForCausalLM.from_pretrained(folder)
for prompt in Path(prompts).read_text().splitlines():
    started = time.perf_counter()
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**inputs, do_sample=False, min_new_tokens=int(new_tokens), max_new_tokens=int(new_tokens))
    seconds = time.perf_counter() - started
    print(
        json.dumps({"prompt": inputs.input_ids.shape[1], "tokens": tokens[0].tolist(), "seconds": seconds}), flush=True
    )
