import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import tuner
from tests.standins.rig import on

ALL = "--tuneBuildRoutes=-.*=*"
EPSILON = ["--accuracyAlgorithm=lInf", "--accuracyThreshold=0.01"]
CONTRACT_KEYS = "verdict backend route native_route speedup interval time_ms default_time_ms loss epsilon reference"


def save_samples(folder, batches):
    """Sample n starts with the value n."""
    folder.mkdir()
    for number, batch in enumerate(batches):
        x = np.arange(batch * 4, dtype=np.float32).reshape(batch, 4) + number
        np.savez(folder / f"{number}.npz", x=x)
    return f"--loadInputs={folder}"


def test_the_fastest_accurate_route_wins_and_its_own_file_is_delivered(rig, cli):
    rig.script(on("-a", time=0.8), on("-b", time=0.5, error=0.1), on("-c", time=0.9))
    ran = cli(*rig.sweep(ALL, "--tuningSearch=mixed", "--saveEngine=out/best.onnx", "--json", *EPSILON))
    summary = ran.json
    assert (ran.code, summary["verdict"], summary["route"]) == (0, "faster", "-a=on -b=off -c=on")
    assert {*CONTRACT_KEYS.split(), "shapes", "engine", "cache", "trials"} <= summary.keys()
    assert summary["speedup"] == pytest.approx(1 / 0.72)
    assert summary["contributions"]["-a"] == {"value": "on", "speedup": pytest.approx(1.25), "measured": True}
    trials = {row["build_route"]: row for row in rig.rows("trial")}
    assert hashlib.sha256(Path(summary["engine"]).read_bytes()).hexdigest() == trials[summary["route"]]["engine_hash"]
    inaccurate = trials["-a=off -b=on -c=off"]
    assert (inaccurate["status"], inaccurate["crash"], inaccurate["ratio"]) == ("inaccurate", False, 0.5)
    assert len(rig.builds) == len(set(rig.builds))


def test_a_failing_route_beside_a_winning_default_is_a_success(rig, cli):
    rig.script(on("-a", build="refuse"), on("-b", time=1.2))
    ran = cli(*rig.sweep(ALL, "--saveEngine=best.onnx"))
    assert ran.code == 0
    assert ran.out.startswith("Keep the default")
    assert '"on"' not in Path("best.onnx").read_text()


@pytest.mark.parametrize("fault", [{"build": "refuse"}, {"error": 1}])
def test_a_failing_default_gives_a_winner_but_no_speed_up(rig, cli, fault):
    rig.script({"when": {"-a": "off"}, **fault}, on("-b", time=0.5))
    ran = cli(*rig.sweep(ALL, "--tuningSearch=full", "--json", *EPSILON))
    assert (ran.code, ran.json["verdict"], ran.json["speedup"]) == (0, "no-baseline", None)
    assert ran.json["route"] == "-a=on -b=on -c=off"
    assert ran.err.index("note: The default route") < ran.err.index("trial 1 ")


def test_when_all_fail_the_reasons_are_given_and_the_old_engine_stays(rig, cli):
    rig.script({"build": "refuse"})
    shipped = '[{"-a": "on"}, 1.0]'
    Path("best.onnx").write_text(shipped)
    ran = cli(*rig.sweep(ALL, "--saveEngine=best.onnx"))
    assert ran.code == 1
    assert "4 × no tactic fits" in ran.out
    assert Path("best.onnx").read_text() == shipped


def test_nan_on_one_sample_never_wins_under_any_epsilon(rig, cli):
    rig.script(on("-a", time=0.1, error=float("nan"), only_where_x_starts=0))
    samples = save_samples(rig.folder / "samples", [1, 1])
    summary = cli(*rig.sweep(ALL, samples, "--accuracyThreshold=inf", "--json")).json
    assert (summary["verdict"], summary["epsilon"], summary["trials"]["inaccurate"]) == ("keep-default", "inf", 1)
    assert [row["accuracy_loss"] for row in rig.rows("trial") if row["error_message"]] == [{"y": "nan"}]


def test_a_route_that_fails_only_on_held_out_samples_gives_way_to_the_next(rig, cli):
    rig.script(on("-a", time=0.5, error=1, only_where_x_starts=3), on("-b", time=0.8))
    samples = save_samples(rig.folder / "samples", [1] * 4)
    assert cli(*rig.sweep(ALL, samples, "--json", *EPSILON)).json["changes"] == {"-b": "on"}
    [cheat] = [row for row in rig.rows("trial") if "-a=on" in row["build_route"]]
    assert cheat["accuracy"]["searched"]["losses"]["y"]["lInf"] == 0


def test_samples_are_timed_as_their_mix_with_a_warning_where_the_winner_loses(rig, cli):
    rig.script(on("-a", time=0.5, time_at_batch={"8": 4}))
    summary = cli(*rig.sweep(ALL, save_samples(rig.folder / "mostly small", [8, 1, 1, 1]), "--json")).json
    assert summary["speedup"] == pytest.approx(1 / (0.75 * 0.5 + 0.25 * 2))
    assert summary["shapes"] == pytest.approx({"x:1x4": 2, "x:8x4": 0.5})
    assert any("slower than the default at x:8x4" in note for note in summary["notes"])
    even = save_samples(rig.folder / "even", [1, 8])
    assert cli(*rig.sweep(ALL, even, "--json")).json["verdict"] == "keep-default"
    assert cli(*rig.sweep(ALL, even, "--shapes=x:1x4", "--json")).json["speedup"] == pytest.approx(2)


def test_an_identical_engine_carries_its_twins_results_and_the_simplest_route_wins(rig, cli):
    rig.script(on("-a", time=0.5), inert=["-b", "-c"])
    expression = "--tuneBuildRoutes=-a=[on|off] -b=[on|off]"
    summary = cli(*rig.sweep(expression, "--tuningSearch=full", "--json")).json
    assert summary["changes"] == {"-a": "on"}
    twins = [(row["twin"], row["ratio"]) for row in rig.rows("trial") if row["status"] == "duplicate"]
    assert twins == [(1, 0.5), (0, 1.0)]


def test_every_engine_keeps_its_own_number_and_the_total_counts_both_phases(rig, cli):
    rig.script(on("-a", time=0.8), on("-b", time=0.8))
    summary = cli(*rig.sweep(ALL, "--tuningSearch=mixed", "--saveEngine=e", "--saveAllEngines", "--json")).json
    assert sum(summary["trials"].values()) == len(rig.builds) == 5
    for row in rig.rows("trial"):
        assert hashlib.sha256(Path(f"e.iter{row['iter']}").read_bytes()).hexdigest() == row["engine_hash"]
    assert Path("e").read_bytes() == Path("e.iter4").read_bytes()


def test_losing_engines_are_deleted(rig, cli):
    knobs = {f"-k{n}": ["off", "on"] for n in range(10)}
    rig.script(*(on(f"-k{n}", time=0.5 + n / 25) for n in range(10)), knobs=knobs)
    cli(*rig.sweep(ALL))
    assert {path.parent.name for path in rig.engines.rglob("*.onnx")} == {"iter0", "iter8", "iter9", "iter10"}


def test_engines_that_do_not_fit_together_are_timed_in_turn(rig, cli):
    rig.script(on("-a", time=0.5), fits=1)
    summary = cli(*rig.sweep(ALL, "--json")).json
    assert summary["speedup"] == pytest.approx(2)
    assert "in turn" in summary["method"]


def test_one_route_is_built_without_disturbing_the_sweep_that_found_it(rig, cli):
    rig.cache.write_text("an unfinished sweep")
    summary = cli("run", "--onnx", rig.model, "--setBuildRoute", "-b=on", "--saveEngine=b.onnx", "--json").json
    assert (summary["verdict"], summary["route"], summary["cache"]) == ("built", "-b=on", None)
    assert json.loads(Path(summary["engine"]).read_text())[0]["-b"] == "on"
    assert (rig.builds, rig.cache.read_text()) == (["-b=on"], "an unfinished sweep")


def test_a_default_far_from_the_reference_needs_an_explicit_epsilon(rig, cli):
    rig.script({"error": 5})
    ran = cli(*rig.sweep(ALL))
    assert (ran.code, len(rig.builds)) == (2, 1)
    assert "--accuracyThreshold" in ran.err
    assert cli(*rig.sweep(ALL, "--accuracyThreshold=inf")).code == 0


def test_a_warm_start_guides_the_search_and_counts_as_nothing_measured(rig, cli):
    knobs = {f"-k{n}": ["off", "on"] for n in range(24)}
    rig.script(on("-k7", time=0.5), knobs=knobs)
    cli(*rig.sweep("--tuneBuildRoutes=-k[4-8]=*"))
    rig.script(on("-k7", time=0.8), knobs=knobs, version="2")
    summary = cli(*rig.sweep(f"--warmStart={rig.cache}", "--maxTrials=2", "--json")).json
    assert summary["changes"]["-k7"] == "on"
    assert (summary["speedup"], len(rig.rows("trial"))) == (pytest.approx(1.25), 2)


def test_tune_takes_flags_in_either_spelling_and_raises_one_kind_of_error(rig):
    rig.script(on("-a", time=0.5))
    result = tuner.tune(rig.model, tuneBuildRoutes="-a=*", warm_up=0, duration=0, iterations=5)
    assert result["verdict"] == result.verdict == "faster"
    with pytest.raises(tuner.TunerError, match="does not take 'maybe'"):
        tuner.tune(rig.model, tune_build_routes="-a=[on|maybe]")
    with pytest.raises(tuner.TunerError, match="Did you mean maxTrials"):
        tuner.tune(rig.model, max_trails=3)


def test_one_route_with_no_epsilon_says_how_far_it_is_from_the_reference(rig, cli):
    rig.script(on("-a", error=0.01))
    exact, rough = (cli(*rig.sweep(f"--setBuildRoute=-{knob}=on", "--json")) for knob in "ba")
    assert not any("relL2" in note for note in exact.json["notes"])
    assert any("own relL2" in note for note in rough.json["notes"])
    assert "-a=on" in rough.err


def test_a_replaced_engine_keeps_its_permissions(rig, cli):
    engine = rig.folder / "best.onnx"
    engine.touch(0o600)
    cli(*rig.sweep("--maxTrials=1", f"--saveEngine={engine}"))
    assert (engine.stat().st_size > 0, engine.stat().st_mode & 0o777) == (True, 0o600)


def test_a_report_does_not_name_an_engine_that_has_since_been_replaced(rig, cli):
    rig.script(on("-a", time=0.5))
    saved = Path(cli(*rig.sweep(ALL, "--saveEngine=best.onnx", "--json")).json["engine"])
    winner = saved.read_bytes()
    assert cli("report", rig.cache, "--json").json["engine"] == str(saved)
    saved.write_text("another sweep's")
    assert Path(cli("report", rig.cache, "--json").json["engine"]).read_bytes() == winner
