"""Judging by the task: answers, distributions, sound, labels, masks and caches."""

import json
import math

import numpy as np
import pytest
from scipy.signal import stft
from scipy.special import rel_entr, softmax

from tests.conftest import ROOT
from tests.tuner.data.samples.cases import decoder, node, parse_model, prepare, refusal, save_model, save_samples
from tuner.core.plain import from_plain, to_json
from tuner.data.accuracy.agreement import agreement, describe_agreement, rule_notes
from tuner.data.accuracy.result import Checked
from tuner.data.accuracy.task_losses import Pair, changed_share, divergence, spectral_distance

TOP1 = {"loadInputs": "in", "accuracyAlgorithm": "top1", "accuracyThreshold": 0.02}
COS = TOP1 | {"accuracyAlgorithm": "cos"}


def classifier(folder, count=100, offset=0, name="logits", **flags):
    """Sample n is of the class n % 3."""
    save_samples(folder / "in", [np.eye(3, dtype="f")[[at % 3]] + offset for at in range(count)])
    return prepare(save_model(folder, [node("Identity", ["x"], [name])], {"x": ["n", 3]}, {name: ["n", 3]}), **flags)


def changing(*samples):
    def change(outputs, number):
        outputs["logits"] = np.roll(outputs["logits"], number in samples, axis=-1)

    return change


def test_top1_and_kl_follow_their_definitions():
    draw = np.random.default_rng(0)
    reference = draw.normal(-68, 2, (2, 40, 3000)).astype("f")
    actual = reference + draw.normal(0, 0.5, reference.shape).astype("f")
    assert changed_share(Pair(actual, reference)) == np.mean(actual.argmax(-1) != reference.argmax(-1)) > 0
    ours, theirs = (softmax(each.astype("d"), axis=-1) for each in (actual, reference))
    expected = rel_entr(theirs, ours).sum(-1).mean()
    assert divergence(Pair(actual, reference)) == pytest.approx(expected)
    assert divergence(Pair(ours, theirs, "probabilities")) == pytest.approx(expected, rel=1e-3)


def test_ties_and_banned_tokens_are_no_change():
    pair = Pair(np.array([[1, 1.001, -np.inf]]), np.array([[1, 1, -np.inf]]))
    assert (changed_share(pair), divergence(pair)) == (0, pytest.approx(0, abs=1e-6))


def test_spectral_distance_hears_level_and_noise_but_not_phase():
    draw = np.random.default_rng(0)
    sound = draw.normal(size=(1, 1, 20480))
    assert spectral_distance(Pair(2 * sound, sound)) == pytest.approx(20 * math.log10(2), rel=1e-3)
    assert spectral_distance(Pair(-sound, sound)) == 0
    hissing = sound + 0.2 * draw.normal(size=sound.shape)
    ours, theirs = (abs(stft(each[0, 0], nperseg=1024, noverlap=768)[2]) for each in (hissing, sound))
    expected = np.sqrt(np.mean((20 * np.log10(ours / theirs)) ** 2, axis=0)).mean()
    assert spectral_distance(Pair(hissing, sound)) == pytest.approx(expected, rel=0.02)
    assert spectral_distance(Pair(hissing.reshape(1, -1, 1), sound.reshape(1, -1, 1))) == pytest.approx(
        expected, rel=0.02
    )


def test_a_waveform_is_judged_as_sound_and_has_no_answers(tmp_path):
    model = save_model(tmp_path, [node("Neg", ["x"], ["y"])], {"x": [1, 1, 9000]}, {"y": [1, 1, 9000]})
    prepared = prepare(model, accuracyAlgorithm="spectral", accuracyThreshold=1)
    louder = prepared.check_with(lambda outputs, number: outputs.update(y=outputs["y"] * 2)).overall
    assert prepared.gate().why(louder) == "the spectral loss of 'y' is 6.02, above ε = 1"
    assert "does not apply" in refusal(model, accuracyAlgorithm="top1", accuracyThreshold=0)


def test_a_share_of_answers_may_change_and_the_rule_can_be_changed_later(tmp_path):
    prepared = classifier(tmp_path, **TOP1)
    accuracy = prepared.check_with(changing(30, 92)).overall
    assert prepared.gate().passes(accuracy)
    assert prepared.gate(accuracy_threshold=0.01).why(accuracy) == (
        "2 of 100 answers changed: samples 30 and 92 (the top1 loss of 'logits' is 0.02, above ε = 0.01)"
    )
    losses = {
        (algorithm, over): prepared.gate(accuracy_algorithm=algorithm, accuracy_over=over).loss(accuracy)["logits"]
        for algorithm in ("top1", "lInf")
        for over in (None, "worst", "mean", "p95")
    }
    assert list(losses.values()) == [0.02, 1, 0.02, 0, 1, 1, 0.02, 0]
    assert prepared.gate(accuracy_over="p95").describe() == "p95 top1 ≤ 0.02"
    many = prepared.check_with(changing(*range(8))).overall
    assert "samples 0, 1, 2, 3, 4 and 3 more" in prepared.gate().why(many)


def test_a_functions_losses_combine_too(tmp_path):
    (tmp_path / "mine.py").write_text("def loss(a, b):\n    return abs(a['logits'] - b['logits']).max()\n")
    prepared = classifier(tmp_path, 4, loadInputs="in", accuracyFunction="mine:loss", accuracyThreshold=0.5)
    accuracy = prepared.check_with(changing(1)).overall
    assert [prepared.gate(accuracy_over=over).share(accuracy) for over in (None, "mean")] == [2, 0.5]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", b"0\n2\n2\n0\n-1\n"),
        ("labels.csv", "label\r\n0\r\n2\r\n2\r\n0\r\n-100".encode("utf-8-sig")),
        ("labels.csv", b'id,text,Label\n1,"a, b\nc",0\n2,d,2\n3,e,2\n\n4,f,0\n5,g,-1\n'),
        ("labels.csv", b"label;\n0;\n2E+00;\n2;\n0;\n-1;\n"),
        ("labels.tsv", b"label\tid\n0\t7\n2\t8\n2\t9\n0\t10\n-1\t11\n"),
        ("labels.json", b"[0, 2, 2, 0, -1]"),
        ("labels.txt", b"0.0e+00\n2.000e+00\n2.0\n0\n-1\n"),
        ("labels.csv", b"sep=;\r\nid;label\r\n1;0\r\n2;2\r\n3;2\r\n4;0\r\n5;-1\r\n"),
        ("labels.csv", b"sep=:\nid:label\n1:0\n2:2\n3:2\n4:0\n5:-1\n"),
        ("labels.csv", b"sep=,\nlabel\n0\n2\n2\n0\n-1\n"),
        ("labels.csv", b"Validation, labels\nRun 7,\n,\nid,label\n1,0\n2,2\n3,2\n4,0\n5,-1\n"),
        ("labels.txt", b"Labels of run 7\n\n0\n2\n2\n0\n-1\n"),
        ("labels.txt", b"# 5 answers\n0  # cat\n2\n# 2 are dogs\n2\n0\n-1\n"),
        ("labels.txt", "label\r\n0\r\n2\r\n2\r\n0\r\n-1\r\n".encode("utf-16")),
        ("labels.npy", None),
    ],
)
def test_with_labels_epsilon_is_the_drop_in_accuracy(tmp_path, name, content):
    (tmp_path / name).write_bytes(content) if content else np.save(tmp_path / name, [0, 2, 2, 0, -1])
    prepared = classifier(tmp_path, 5, **TOP1, loadLabels=name)
    checks = [prepared.check_with(changing(*samples)) for samples in ([0], [1], [0, 1], [4])]
    assert [prepared.gate().loss(each.overall)["logits"] for each in checks] == [0.25, -0.25, 0, 0]
    assert [prepared.gate().passes(each.overall) for each in checks] == [False, True, True, True]
    assert prepared.gate().why(checks[0].overall).startswith("right answers went from 3 to 2 of 4")
    assert describe_agreement(checks[0], prepared.settings).endswith("accuracy 50%, against the unchanged model's 75%")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0 1", "2 labels, but 'logits' has 3"),
        ("1 2 3", "Count them from 0"),
        ("0\ncat\n1", "'cat'"),
        ("", "0 labels"),
        ("label\nn/a\n0\n1", "'n/a'"),
        ("0\n1.000\n2", "may be thousands"),
        ("id,class\n1,0", "headed `label`"),
        ("id,label\n1,0\n2\n3,1", "holds ''"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, text, words):
    (tmp_path / "labels.txt").write_text(text)
    assert words in refusal(classifier(tmp_path, 3).model, **TOP1, loadLabels="labels.txt")


def test_top1_on_a_decoder_judges_the_logits_and_guards_the_cache(tmp_path):
    prepared = prepare(decoder(tmp_path, [(1, 200), (1, 300)]), **TOP1)

    def rounded(outputs, number):
        outputs["present.0.key"] = outputs["present.0.key"].round(1)

    def ruined(outputs, number):
        outputs["present.0.value"][:, -1] = 0

    checked = prepared.check_with(rounded)
    assert (prepared.gate().loss(checked.overall), checked.logits) == ({"logits": 0}, ("logits",))
    assert not any("present" in note for note in rule_notes(checked, prepared.settings))
    accuracy = prepared.check_with(ruined).overall
    assert accuracy.losses["present.0.value"]["l0"] < 0.01
    assert "'present.0.value' is 1, above the 0.5 allowed" in prepared.gate().why(accuracy)


def test_a_cache_is_known_by_its_growth_whatever_its_name(tmp_path):
    graph = (
        "g (float[1,1,8] x, float[1,p,8] a) => (float[1,1,8] y, float[1,t,8] b) { y = Neg(x) b = Concat<axis=1>(a, x) }"
    )
    prepared = prepare(parse_model(tmp_path, graph), shapes="a:1x3x8", accuracyAlgorithm="top1", accuracyThreshold=0)
    assert list(prepared.gate().loss(prepared.check().overall)) == ["y"]


def test_a_representation_is_no_cache(tmp_path):
    graph = """g (float[2,8] x) => (float[2,8] logits, float[2,8] representation) {
        logits = Neg(x)  representation = Abs(x) }"""
    prepared = prepare(parse_model(tmp_path, graph), accuracyAlgorithm="top1", accuracyThreshold=0)
    assert prepared.plan.layout.caches == ()


def test_rules_take_wildcards_and_the_closest_wins(tmp_path):
    rules = {
        "present.*": {"accuracyThreshold": 0.1},
        "present.1.*": "ignore",
        "present.1.key": {"accuracyAlgorithm": "l1"},
    }
    model = decoder(tmp_path, [(2, 2)], layers=2)
    prepared = prepare(model, **TOP1, outputs=rules)

    def scaled(outputs, number):
        outputs["present.0.key"] *= 1.2
        outputs["present.1.value"] *= np.nan

    accuracy = prepared.check_with(scaled).overall
    assert list(prepared.gate().loss(accuracy)) == ["logits", "present.0.key", "present.0.value", "present.1.key"]
    for default in (None, accuracy):
        assert prepared.gate(default).why(accuracy) == "the relL2 loss of 'present.0.key' is 0.2, above ε = 0.1"
    assert "not an output" in refusal(model, **TOP1, outputs={"cache.*": "ignore"})


def test_a_row_with_sixty_caches_stays_small_and_tells_the_search_of_them(tmp_path):
    prepared = prepare(decoder(tmp_path, [(1, past) for past in range(1, 9)], layers=30), **COS)
    draw = np.random.default_rng(0)

    def blurred(outputs, number):
        outputs |= {name: each + draw.normal(0, 0.01, each.shape).astype("f") for name, each in outputs.items()}

    checked = prepared.check_with(blurred)
    assert len(to_json(checked)) < 20_000
    assert checked.for_search.losses.keys() == checked.overall.losses.keys()
    assert checked.for_search.samples == 6


def test_a_loss_that_applies_to_no_output_is_refused_or_reported(tmp_path):
    prepared = classifier(tmp_path, 2, **TOP1)
    accuracy, gate = prepared.check().overall, prepared.gate(accuracy_algorithm="spectral")
    assert (gate.passes(accuracy), prepared.gate().unrecorded(accuracy)) == (False, None)
    assert "no output is audio" in gate.unrecorded(accuracy)
    one_logit = save_model(tmp_path, [node("Neg", ["x"], ["logit"])], {"x": [9, 1]}, {"logit": [9, 1]})
    assert "two or more scores" in refusal(one_logit, accuracyAlgorithm="top1", accuracyThreshold=0)


def test_a_released_cache_is_judged_by_what_it_has_and_says_what_it_lacks(tmp_path):
    row = json.loads((ROOT / "tests/fixtures/v1/sweep.jsonl").read_text().splitlines()[2])
    accuracy, prepared = from_plain(row["accuracy"], Checked).overall, classifier(tmp_path, 1, **COS)
    assert (prepared.gate().passes(accuracy), prepared.gate().unrecorded(accuracy)) == (True, None)
    for changes in ({"accuracy_algorithm": "top1"}, {"accuracy_over": "mean"}):
        gate = prepared.gate(**changes)
        assert (gate.passes(accuracy), "start a new sweep" in gate.unrecorded(accuracy)) == (False, True)


def padded(folder, **flags):
    """Two sentences of two tokens and one. The output `pooled` has the mask's shape only by chance."""
    graph = """g (float[b,t,3] x, int64[b,t] attention_mask) => (float[b,t,3] logits, float[b,2] pooled) {
        logits = Identity(x)  pooled = ReduceSum<keepdims=0>(x, last) }"""
    np.savez(folder / "in.npz", x=np.eye(3, dtype="f")[[[0, 1], [2, 0]]], attention_mask=[[1, 1], [1, 0]])
    return prepare(parse_model(folder, graph, last=np.array([2])), loadInputs="in.npz", **flags)


def test_masked_positions_do_not_count(tmp_path):
    def at_the_padding(outputs, number):
        outputs["logits"][1, 1] = np.nan
        outputs["logits"][0, 0, 1] = 2
        outputs["pooled"][1, 1] += 5

    prepared = padded(tmp_path, accuracyMask="attention_mask")
    accuracy = prepared.check_with(at_the_padding).overall
    assert (accuracy.fault, accuracy.losses["logits"]["top1"], accuracy.losses["pooled"]["lInf"]) == (None, 1 / 3, 5)
    assert "padding" not in prepared.notes
    unasked = padded(tmp_path)
    assert unasked.check_with(at_the_padding).overall == accuracy
    assert "'attention_mask' marks as padding are left out" in unasked.notes


def test_a_mask_along_the_scores_hides_those_scores():
    pair = Pair(np.array([[1.0, 2, 9]]), np.array([[1.0, 2, 0]]), keep=np.array([[True, True, False]]))
    assert (changed_share(pair), divergence(pair)) == (0, 0)


def test_a_mask_that_covers_nothing_or_everything_is_refused(tmp_path):
    model = save_model(tmp_path, [node("Neg", ["x"], ["y"])], {"x": [2, 3], "m": [5], "k": [2]}, {"y": [2, 3]})
    np.savez(tmp_path / "in.npz", x=np.ones((2, 3), "f"), m=np.ones(5, "f"), k=np.zeros(2, "f"))
    assert "would leave nothing out" in refusal(model, loadInputs="in.npz", accuracyMask="m")
    assert "0 everywhere" in refusal(model, loadInputs="in.npz", accuracyMask="k")


def test_too_few_answers_for_the_rule_are_pointed_out(tmp_path):
    prepared = classifier(tmp_path, 4, offset=-68, **COS)
    checked = prepared.check_with(changing(0, 1, 2))
    assert (prepared.gate().passes(checked.overall), agreement(checked, prepared.settings)) == (False, {"logits": 0.25})
    (note,) = rule_notes(checked, prepare(prepared.model, **TOP1).settings)
    assert "takes 150 answers, and they hold 4" in note and "--loadInputs" in note


def test_a_sound_rule_gets_no_warning(tmp_path):
    prepared = classifier(tmp_path, 30, **COS)
    checked = prepared.check()
    for flags in (COS, TOP1 | {"accuracyThreshold": 0.1}, COS | {"accuracyOver": "p95"}, {}):
        assert rule_notes(checked, prepare(prepared.model, **flags).settings) == []


def test_an_output_that_top1_cannot_judge_is_held_to_the_loss_that_suits_it(tmp_path):
    nodes = [node("Neg", ["x"], ["logits"]), node("Abs", ["x"], ["pred_boxes"])]
    model = save_model(tmp_path, nodes, {"x": [40, 4]}, {"logits": [40, 4], "pred_boxes": [40, 4]})
    prepared = prepare(model, accuracyAlgorithm="top1", accuracyThreshold=0.1)

    def boxes_times(factor):
        return prepared.check_with(lambda outputs, number: outputs["pred_boxes"].__imul__(factor)).overall

    assert prepared.gate().passes(boxes_times(1.01))
    assert "'pred_boxes' is 0.2, above the 0.02 allowed where top1" in prepared.gate().why(boxes_times(1.2))


def test_with_no_epsilon_a_few_indices_may_change_but_no_exact_integer(tmp_path):
    graph = """g (float[200,900] x, int64[200] n) => (int32[200] best, int64[200] sums) {
        at = ArgMax<axis=1, keepdims=0>(x)  best = Cast<to=6>(at)  sums = Add(n, n) }"""
    prepared = prepare(parse_model(tmp_path, graph))

    def with_wrong(name, count):
        return prepared.check_with(lambda outputs, number: np.add.at(outputs[name], range(count), 5000)).overall

    gate = prepared.gate(with_wrong("best", 1))
    assert [gate.passes(with_wrong("best", count)) for count in (2, 3)] == [True, False]
    assert not gate.passes(with_wrong("sums", 1))
    reduced = prepared.gate(with_wrong("best", 60), reduced=True)
    assert [reduced.passes(with_wrong("best", count)) for count in (100, 200)] == [True, False]


def test_with_no_epsilon_kept_boxes_may_come_in_another_order_or_number(tmp_path):
    graph = "g (float[1,200,4] b, float[1,1,200] s) => (int64[n,3] kept) { kept = NonMaxSuppression(b, s, most, iou) }"
    prepared = prepare(parse_model(tmp_path, graph, most=np.array([200]), iou=np.ones(1, "f")))
    gate = prepared.gate(prepared.check().overall)

    def keeping(rows):
        return prepared.check_with(lambda outputs, number: outputs.update(kept=outputs["kept"][rows])).overall

    assert gate.passes(keeping(slice(None, 0, -1)))
    assert "100 of 200 answers changed" in gate.why(keeping(slice(100)))


def test_with_no_epsilon_sound_fp16_builds_pass(tmp_path):
    prepared = classifier(tmp_path, 1, loadInputs="in")

    def off_by(share):
        return prepared.check_with(lambda outputs, number: outputs["logits"].__imul__(1 + share)).overall

    gate = prepared.gate(off_by(0.02), reduced=True)
    assert [gate.passes(off_by(share)) for share in (0.003, 0.07, 0.15)] == [True, True, False]
    assert not prepared.gate(off_by(0.02)).passes(off_by(0.07))
