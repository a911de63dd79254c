"""Whole sweeps that are judged by a task, with the report and the check that follow them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml

from tests.tuner.data.samples.cases import decoder, parse_model, save_samples

INT8 = "-precision:.*=int8"
BOTH = ["--tuneBuildRoutes=-ort:threads=1 -precision:.*=[keep|int8]", "--accuracyConfidence=0"]
LEVELS = "--tuneBuildRoutes=-ort:level=[all|none]"
QUICK = ["--backend=onnxruntime", "--iterations=2", "--duration=0", "--warmUp=0"]
CACHE = "model.tuning.jsonl"


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: cli("run", "--model=model.onnx", "--loadInputs=in", *QUICK, *flags)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, "f")


def outputs(model, **inputs):
    return onnxruntime.InferenceSession(model).run(None, inputs)[0]


def classifier(folder, offset=0):
    """Four batches of 50 rows, which are returned. int8 changes some of their answers, and most with an offset."""
    weights, rows = normal(0, 64, 200) / 8, normal(1, 200, 64)
    weights[0], rows[:, 0] = weights[0] + offset, -3
    parse_model(folder, "g (float[n,64] x) => (float[n,200] logits) { logits = MatMul(x, w) }", w=weights)
    save_samples(folder / "in", np.split(rows, 4))
    return rows


def reasons(checked):
    return [reason["code"] for reason in checked.json["reasons"]]


def test_neither_cos_nor_top1_passes_answers_that_change_under_an_offset(sweep, cli, tmp_path):
    classifier(tmp_path, offset=30)
    summary = sweep(*BOTH, "--accuracyAlgorithm=cos", "--accuracyThreshold=1e-3", "--objective=size", "--json").json
    assert (summary["changes"], summary["top1_agreement"]) == ({}, {"logits": 1})
    assert "the cos loss of 'logits'" in cli("report", CACHE, "--json").json["failures"][0]["reason"]
    again = cli("report", CACHE, "--accuracyAlgorithm=top1", "--accuracyThreshold=0.05", "--json").json
    assert "of 200 answers changed: samples 0, 1, 2 and 3" in again["failures"][0]["reason"]


def test_a_top1_route_is_picked_again_and_checked_by_the_answers_of_the_engine(sweep, cli, tmp_path):
    rows = classifier(tmp_path, offset=2)
    rule = ["--accuracyAlgorithm=top1", "--accuracyThreshold=0.5"]
    summary = sweep(*BOTH, *rule, "--objective=size", "--saveRoute=route.yaml", "--json").json
    checked = cli("check", "route.yaml", "--saveEngine=checked.onnx", "--json")
    changed = [
        np.mean(outputs("checked.onnx", x=batch).argmax(1) != outputs("model.onnx", x=batch).argmax(1))
        for batch in np.split(rows, 4)
    ]
    mean = summary["loss"]["logits"]
    # The same samples are also run in batches, where int8 may lose a little more.
    assert 0 < np.mean(changed) - 1e-9 <= mean < max(changed)
    assert summary["loss"] == checked.json["files"][0]["loss"]
    cli("report", CACHE, "--html=page.html")
    assert "mean top1 loss" in Path("page.html").read_text(encoding="utf-8")
    between = f"--accuracyThreshold={(mean + max(changed)) / 2}"
    assert cli("report", CACHE, between, "--json").json["changes"] == summary["changes"]
    assert cli("report", CACHE, between, "--accuracyOver=worst", "--json").json["changes"] == {}
    saved = yaml.safe_load(Path("route.yaml").read_text())
    saved["settings"]["accuracyThreshold"] = float(mean / 2)
    Path("route.yaml").write_text(yaml.safe_dump(saved))
    assert reasons(cli("check", "route.yaml", "--json")) == ["inaccurate"]


def test_with_labels_epsilon_is_the_drop_in_accuracy(sweep, cli, tmp_path):
    rows = classifier(tmp_path, offset=10)
    labels = outputs("model.onnx", x=rows).argmax(1)
    labels[::2] = (labels[::2] + 1) % 200
    np.savetxt("labels.txt", labels, "%d")
    files = ["--loadLabels=labels.txt", "--saveRoute=ci/route.yaml", "--saveEngine=best.onnx"]
    summary = sweep(*BOTH, *files, "--accuracyThreshold=0.5", "--objective=size", "--json").json
    answers = np.concatenate([outputs("best.onnx", x=batch).argmax(1) for batch in np.split(rows, 4)])
    drop = 0.5 - np.mean(answers == labels)
    # The same samples are also run in batches, where int8 may lose a little more.
    assert summary["algorithm"] == "drop" and drop - 1e-9 <= summary["loss"]["logits"] < 1.5 * drop
    assert 0 < drop < 1 - summary["top1_agreement"]["logits"] and "unchanged model's 50%" in summary["answers"]
    again = cli("report", CACHE, f"--accuracyThreshold={drop / 2}", "--json").json
    assert again["changes"] == {} and "right answers went from 100 to" in again["failures"][0]["reason"]
    [checked] = cli("check", "ci/route.yaml", "--json").json["files"]
    assert (checked["verdict"], checked["loss"]) == ("pass", summary["loss"])


def test_a_route_that_strays_only_in_the_padding_passes_under_a_mask(sweep, cli, tmp_path):
    parse_model(
        tmp_path,
        "g (float[1,s,64] x, int64[1,s] attention_mask) => (float[1,s,64] hidden) { hidden = MatMul(x, w) }",
        w=normal(0, 64, 64),
    )
    Path("in").mkdir()
    for number, length in enumerate((3, 5)):
        mask = (np.arange(12) < length).astype(np.int64)[None]
        np.savez(
            f"in/{number}.npz",
            x=normal(number, 1, 12, 64) * np.where(mask, 1, 1e-3)[..., None].astype("f"),
            attention_mask=mask,
        )
    flags = [f"--setBuildRoute={INT8}", "--accuracyAlgorithm=l0", "--rtol=0.5", "--accuracyThreshold=0.1", "--json"]
    unasked = sweep(*flags).json
    assert unasked["verdict"] == "built" and any("marks as padding" in note for note in unasked["notes"])
    masked = sweep(*flags, "--accuracyMask=attention_mask", "--saveRoute=route.yaml").json
    assert (masked["verdict"], masked["loss"]) == ("built", unasked["loss"])
    [checked] = cli("check", "route.yaml", "--json").json["files"]
    assert (checked["verdict"], checked["loss"]) == ("pass", masked["loss"])


def test_a_random_model_is_checked_under_fixed_noise_and_delivered_random(sweep, cli, tmp_path):
    graph = """g (float[2,64] x) => (float[2,64] y) {
        mean = MatMul(x, w)  noise = RandomUniformLike<low=-9.0, high=9.0>(mean)  y = Add(mean, noise) }"""
    parse_model(tmp_path, graph, w=normal(0, 64, 64))
    save_samples(tmp_path / "in", [normal(1, 2, 64), normal(2, 2, 64)])
    files = ["--saveEngine=best.onnx", "--saveRoute=route.yaml"]
    rule = ["--accuracyAlgorithm=cos", "--accuracyThreshold=1e-3"]
    summary = sweep(*BOTH, *rule, *files, "--objective=size", "--json").json
    assert (summary["verdict"], summary["trials"]["ok"]) == ("smaller", 2) and 0 < summary["loss"]["y"] < 1e-3
    assert any("fixed noise" in note for note in summary["notes"])
    assert cli("report", CACHE, "--accuracyThreshold=1e-9", "--json").json["changes"] == {}
    [checked] = cli("check", "route.yaml", "--saveEngine=checked.onnx", "--json").json["files"]
    assert (checked["verdict"], checked["loss"]) == ("pass", summary["loss"])
    for engine in ("best.onnx", "checked.onnx"):
        session = onnxruntime.InferenceSession(engine)
        first, second = (session.run(None, {"x": normal(1, 2, 64)})[0] for _ in range(2))
        assert np.abs(first - second).max() > 9


def test_the_summary_of_a_decoder_with_60_cache_inputs_fits_a_screen(sweep, cli, tmp_path):
    decoder(tmp_path, [(6, 0), (1, 6), (1, 7), (4, 0)], layers=30)
    ran = sweep(LEVELS, "--accuracyAlgorithm=top1", "--accuracyThreshold=0.05")
    assert ran.code == 0 and "Top-1     100%" in ran.out
    for text in (ran.out, ran.err, cli("report", CACHE).out):
        lines = text.replace(str(tmp_path), "").splitlines()
        assert sum(len(line) // 120 + 1 for line in lines) <= 50 and max(map(len, lines)) <= 240


def test_a_search_of_precisions_needs_no_loss_and_keeps_the_one_that_it_chose(sweep, cli, tmp_path):
    graph = """g (float[n,64] x) => (float[n,200] logits, float[n,64] embedding, float[n,64] extra) {
        logits = MatMul(x, w)  embedding = Tanh(x)  extra = Neg(x) }"""
    parse_model(tmp_path, graph, w=normal(0, 64, 200) / 8)
    save_samples(tmp_path / "in", [normal(seed, 4, 64) for seed in range(40)])
    Path("rules.yaml").write_text("outputs: {extra: ignore}")
    flags = ["--tunePrecision", "--config=rules.yaml", "--objective=size", "--maxTrials=2", "--json"]
    summary = sweep(*flags, "--saveRoute=route.yaml").json
    assert (summary["algorithm"], summary["epsilon"]) == ("kl", 0.002)
    assert any("'embedding' (embeddings or other features) within cos ≤ 0.001" in note for note in summary["notes"])
    saved = yaml.safe_load(Path("route.yaml").read_text())["settings"]
    assert saved["outputs"]["embedding"] == {"accuracyAlgorithm": "cos", "accuracyThreshold": 0.001}
    assert sweep(*flags, "--continue").json["loss"] == summary["loss"]


def test_a_loaded_engine_does_not_set_its_own_limit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier(tmp_path)
    older = onnx.load("model.onnx")
    weights = onnx.numpy_helper.to_array(older.graph.initializer[0])
    older.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights + normal(2, 64, 200) / 200, "w"))
    onnx.save(older, "older.onnx")
    ran = cli("run", "--loadEngine=older.onnx", "--model=model.onnx", "--loadInputs=in", *QUICK)
    assert ran.code == 1 and "above ε = 0.005" in ran.out
