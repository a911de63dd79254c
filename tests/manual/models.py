"""A tiny model of each kind that the guides tune, with the real one's inputs and outputs."""

import numpy as np

from tests.tuner.data.recording.programs import save

WIDTH, VOCABULARY, TOKENS = 128, 200, 128
BOXES, CLASSES = 100, 6

_DECODE = """
def decode(decoder, token, **heard):
    past, tokens = np.zeros((1, 0, 128), np.float32), [token]
    for _ in range(4):
        logits, past = decoder.run(None, {"input_ids": np.array([tokens[-1:]]), "past": past, **heard})
        tokens.append(int(logits.argmax()))
    return tokens
"""
_IMPORTS = "import sys\nimport numpy as np\nimport onnxruntime as ort\n"
_CHAT = """
decoder = ort.InferenceSession(sys.argv[1] + "/model.onnx")
for prompt in open(sys.argv[2]):
    print(decode(decoder, len(prompt)))
"""
_TRANSCRIBE = """
encoder = ort.InferenceSession(sys.argv[1] + "/encoder_model.onnx")
decoder = ort.InferenceSession(sys.argv[1] + "/decoder_model_merged.onnx")
for clip in sys.argv[2:]:
    [heard] = encoder.run(None, {"input_features": np.fromfile(clip, np.float32).reshape(1, -1, 128)})
    print(decode(decoder, len(open(clip, "rb").read()) % 199, encoder_hidden_states=heard))
"""
_APP = """
session = ort.InferenceSession(sys.argv[1] + "/model.onnx")
for number in range(8):
    session.run(None, dict(np.load(f"samples/{number}.npz")))
"""


def _weight(seed, rows=WIDTH, columns=WIDTH):
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)


def _table():
    return np.random.default_rng(0).standard_normal((VOCABULARY, WIDTH), np.float32)


def _save_encoder(path):
    graph = """encoder (int64[batch,length] input_ids, int64[batch,length] attention_mask,
                        int64[batch,length] token_type_ids) => (float[batch,length,128] last_hidden_state) {
        embedded = Gather(table, input_ids)  wide = MatMul(embedded, up)  bent = Tanh(wide)
        narrow = MatMul(bent, down)  last_hidden_state = LayerNormalization(narrow, scale)
    }"""
    weights = {"up": _weight(1, WIDTH, 512), "down": _weight(2, 512, WIDTH), "scale": np.ones(WIDTH, np.float32)}
    save(path, graph, table=_table(), **weights)


def _save_decoder(path, is_listening):
    heard, hearing = "", "state = Identity(said)"
    if is_listening:
        heard = ", float[1,frames,128] encoder_hidden_states"
        hearing = "heard = ReduceMean<axes=[1]>(encoder_hidden_states)  state = Add(said, heard)"
    graph = f"""decoder (int64[1,1] input_ids, float[1,length,128] past{heard})
        => (float[1,1,{VOCABULARY}] logits, float[1,longer,128] present) {{
        embedded = Gather(table, input_ids)  new = MatMul(embedded, w)  present = Concat<axis=1>(past, new)
        said = ReduceMean<axes=[1]>(present)  {hearing}  logits = MatMul(state, head)
    }}"""
    save(path, graph, table=_table(), w=_weight(3), head=2 * _weight(4, WIDTH, VOCABULARY))


def embedder(folder):
    """As a file with samples, and as a folder with a program."""
    _save_encoder(folder / "model.onnx")
    _save_encoder(folder / "models/model.onnx")
    (folder / "app.py").write_text(_IMPORTS + _APP)
    (folder / "samples").mkdir()
    mask = np.ones((1, TOKENS), np.int64)
    for number in range(8):
        tokens = np.random.default_rng(number).integers(VOCABULARY, size=mask.shape)
        np.savez(folder / f"samples/{number}.npz", input_ids=tokens, attention_mask=mask, token_type_ids=0 * mask)


def language_model(folder):
    _save_decoder(folder / "smollm2/model.onnx", is_listening=False)
    (folder / "chat.py").write_text(_IMPORTS + _DECODE + _CHAT)
    (folder / "prompts.txt").write_text("".join("Why? " * count + "\n" for count in range(1, 10)))
    (folder / "steps").mkdir()
    for number in range(16):
        past = np.random.default_rng(number).standard_normal((1, 2 + number % 2, WIDTH), np.float32)
        np.savez(folder / f"steps/{number}.npz", input_ids=np.array([[number]]), past=past)


def speech_pipeline(folder):
    encoder = """encoder (float[1,frames,128] input_features) => (float[1,frames,128] last_hidden_state) {
        mixed = MatMul(input_features, w)  last_hidden_state = Tanh(mixed)
    }"""
    save(folder / "whisper/encoder_model.onnx", encoder, w=_weight(5))
    _save_decoder(folder / "whisper/decoder_model_merged.onnx", is_listening=True)
    (folder / "transcribe.py").write_text(_IMPORTS + _DECODE + _TRANSCRIBE)
    (folder / "clips").mkdir()
    for number in range(9):
        np.random.default_rng(number).standard_normal((3 + number, WIDTH), np.float32).tofile(
            folder / f"clips/{number}.wav"
        )


def detector(folder):
    """As DETR, it gives logits whose last class means no object, beside boxes. Even 4 bits keep both within ε."""
    graph = f"""detector (float[1,{BOXES},128] pixel_values)
        => (float[1,{BOXES},{CLASSES}] logits, float[1,{BOXES},4] pred_boxes) {{
        features = MatMul(pixel_values, w)  logits = MatMul(features, classes)
        raw = MatMul(features, corners)  pred_boxes = Sigmoid(raw)
    }}"""
    mixing = np.linalg.qr(_weight(6))[0]
    heads = {"classes": mixing.T[:, :CLASSES].copy(), "corners": mixing.T[:, CLASSES : CLASSES + 4] / 4}
    save(folder / "detr.onnx", graph, w=mixing, **heads)
    (folder / "pictures").mkdir()
    for number in range(16):
        chance = np.random.default_rng(number)
        picture = chance.normal(0, 0.5, (1, BOXES, WIDTH)).astype(np.float32)
        classes = np.full(BOXES, CLASSES - 1)
        classes[:10] = chance.integers(CLASSES - 1, size=10)
        picture[0, np.arange(BOXES), classes] += 10
        np.savez(folder / f"pictures/{number}.npz", pixel_values=picture)
