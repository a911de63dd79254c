"""Which routes the held-out samples admit, and what the user is told."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from msgspec import structs

from tests.tuner.data.samples.cases import parse_model, save_samples
from tests.tuner.sweep.rules.results import add, history_of, names, verdict
from tuner.data.accuracy.result import Accuracy, Bound, Checked
from tuner.reports.bound_text import sweep_promise
from tuner.store.explanations import why_not
from tuner.store.reading import read_cache
from tuner.sweep.rules.fallback import lacks_fallback
from tuner.sweep.rules.finalists import replayed_shortlist
from tuner.sweep.rules.standing import standing_result


def accuracy(cos):
    return Accuracy({"y": {"cos": cos, "relL2": (2 * cos) ** 0.5}}, samples=8, kinds={"y": "features"})


def add_lossy(history, knobs, ratio, forecast, limit):
    """Both are shares of ε, and every sample passes."""
    bound = Bound(0.95, accuracy(limit / 100), accuracy(forecast / 100))
    return add(history, knobs, ratio, accuracy=Checked(accuracy(0.001), accuracy(0.001), bound=bound))


@pytest.fixture
def history():
    return history_of({}, accuracyAlgorithm="cos", accuracyThreshold=0.01, accuracyConfidence=0.95, heldOutSamples=8)


def passing(history):
    return names(entry for entry in history.entries.values() if history.passes(entry))


def test_the_test_ends_at_the_first_failure_though_a_bolder_route_was_lucky(history):
    add_lossy(history, "-a", 0.9, forecast=0.3, limit=0.4)
    failing = add_lossy(history, "-b", 0.7, forecast=0.8, limit=1.2)
    lucky = add_lossy(history, "-c", 0.5, forecast=0.9, limit=0.95)
    assert names(replayed_shortlist(history))[0] == "-a"
    assert "may be 0.012, above ε = 0.01" in why_not(history, failing)
    assert "ended at a safer route" in why_not(history, lucky)
    assert "admit trial 3, which passes on these and is about 1.80× faster" in sweep_promise(
        history, history.by_iter[1]
    )
    history.adjust(replace(history.settings, accuracy_threshold=0.013))
    assert passing(history) == ["", "-a", "-b", "-c"]


def test_a_route_that_could_not_win_does_not_end_the_test(history):
    add_lossy(history, "-a", 0.8, forecast=0.3, limit=0.4)
    add_lossy(history, "-b", 0.9, forecast=0.5, limit=2)
    add_lossy(history, "-c", 0.5, forecast=1.1, limit=0.9)
    assert passing(history) == ["", "-a", "-c"]


def test_the_search_is_told_the_forecast_and_never_the_bound(history):
    entry = add_lossy(history, "-a", 0.8, forecast=0.6, limit=3)
    assert history.search_result(entry)[2] == pytest.approx(0.6)


def test_a_lossless_route_needs_no_bound(history):
    add_lossy(history, "-a", 0.9, forecast=0.3, limit=2)
    exact = add(history, "-b", 0.5, accuracy=Checked(accuracy(1e-12)))
    assert passing(history) == ["", "-b"] and "None is needed" in sweep_promise(history, exact)


def test_a_route_that_loses_accuracy_only_on_held_out_samples_needs_its_bound(history):
    bound = Bound(0.95, accuracy(0.02), accuracy(1e-12))
    assert not history.passes(add(history, "-a", 0.5, accuracy=Checked(accuracy(0.009), accuracy(1e-12), bound=bound)))


def test_a_named_route_does_not_excuse_its_own_loss(history):
    history.adjust(replace(history.settings, set_build_route="-a=on"))
    named = add_lossy(history, "", 1.0, forecast=0.5, limit=2)
    assert "on fresh inputs the cos loss of 'y' may be 0.02" in why_not(history, named)


def test_a_lossy_knob_of_the_back_end_is_said_to_have_no_bound():
    history = history_of({}, accuracyAlgorithm="cos", accuracyThreshold=0.01, accuracyConfidence=0.95)
    history.header = structs.replace(history.header, reference="onnxruntime")
    lossy = add(history, "-a", 0.5, accuracy=Checked(accuracy(0.009)))
    assert "fresh inputs may exceed ε. --heldOutSamples" in sweep_promise(history, lossy)
    assert sweep_promise(history, add(history, "-b", 0.5, accuracy=Checked(accuracy(1e-12)))) is None


def test_a_later_check_must_hold_the_bound_too(history):
    entry = add_lossy(history, "-a", 0.5, forecast=0.5, limit=0.9)
    first = entry.trial.accuracy
    assert history.passes_again(entry, first)
    assert not history.passes_again(entry, replace(first, bound=replace(first.bound, limits=accuracy(0.011))))


def test_later_routes_do_not_undo_a_winners_test_but_a_tighter_epsilon_does(history):
    winner = add_lossy(history, "-a", 0.5, forecast=0.8, limit=0.9)
    history.apply(verdict("faster", winner.trial.iter, {winner.trial.iter: (1.9, 2, 2.1)}))
    add_lossy(history, "-b", 0.7, forecast=0.5, limit=1.1)
    assert standing_result(history).winner == winner.trial.iter
    history.adjust(replace(history.settings, accuracy_threshold=0.008))
    assert standing_result(history) is None


@pytest.mark.parametrize(
    ("results", "lacks"),
    [
        ([(1, 0)], False),
        ([(1, 0), (2, 3)], True),
        ([(1.05, 0.1), (2, 0.95)], True),
        ([(1.7, 0.6), (2, 0.95), (3, 4)], False),
        ([(2, 0.2)], False),
    ],
)
def test_a_fallback_must_be_safe_and_keep_most_of_the_gain(results, lacks):
    assert lacks_fallback(results) is lacks


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw = np.random.default_rng(0).standard_normal
    parse_model(tmp_path, "g (float[1,64] x) => (float[1,256] y) { y = MatMul(x, w) }", w=draw((64, 256), "f"))
    save_samples(tmp_path / "in", draw((8, 1, 64), "f"))
    flags = ["--model=model.onnx", "--backend=onnxruntime", "--iterations=2", "--duration=0", "--warmUp=0"]
    flags += ["--tuneBuildRoutes=-ort:threads=1 -precision:.*=[keep|w8|w4]", "--objective=size"]
    return lambda *more: cli("run", *flags, "--accuracyAlgorithm=cos", *more)


def test_generated_inputs_are_refused_before_any_build(sweep):
    ran = sweep("--accuracyThreshold=0.01")
    assert ran.code == 2 and "--loadInputs" in ran.err and not Path("model.tuning.jsonl").exists()


def test_the_bound_decides_in_the_sweep_the_report_and_the_check(sweep, cli):
    bold = sweep("--loadInputs=in", "--accuracyThreshold=0.1", "--saveRoute=route.yaml", "--json").json
    [loss], [bound] = bold["loss"].values(), bold["loss_bound"].values()
    assert list(bold["changes"].values()) == ["w4"] and loss < bound < 0.1
    assert f"is within {bound:g} on 95% of fresh inputs like the 5 held-out samples" in bold["promise"]
    assert bold["promise"] in cli("report", "model.tuning.jsonl", "--html=page.html").out
    assert "5 held-out samples" in Path("page.html").read_text()
    [checked] = cli("check", "route.yaml", "--json").json["files"]
    assert (checked["verdict"], checked["loss_bound"]) == ("pass", bold["loss_bound"])
    assert bold["promise"].startswith(checked["promise"])

    between = (loss + bound) / 2
    saved = yaml.safe_load(Path("route.yaml").read_text())
    saved["settings"]["accuracyThreshold"] = between
    Path("tighter.yaml").write_text(yaml.safe_dump(saved))
    tighter = cli("check", "tighter.yaml")
    assert tighter.code == 1 and "on fresh inputs" in tighter.out
    picked = cli("report", "model.tuning.jsonl", f"--accuracyThreshold={between}", "--json").json
    again = sweep("--loadInputs=in", f"--accuracyThreshold={between}", "--continue", "--json")
    assert again.code == 0, again.err
    safe = again.json
    assert list(safe["changes"].values()) == list(picked["changes"].values()) == ["w8"]
    assert "might admit trial" in safe["promise"]

    refused = cli("run", "--continue", "--accuracyAlgorithm=l0")
    assert refused.code == 2 and "60 samples" in refused.err
    assert read_cache(Path("model.tuning.jsonl")).settings.accuracy_algorithm == "cos"
