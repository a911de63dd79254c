import numpy as np

from tests.standins.rig import on

SAMPLES = 60
FIRST_LOOK, SECOND_LOOK = 8, 16


def test_a_check_stops_once_it_cannot_pass_and_a_looser_epsilon_completes_it(rig, cli):
    (rig.folder / "samples").mkdir()
    for number in range(SAMPLES):
        np.savez(rig.folder / "samples" / f"{number}.npz", x=np.float32([[number, 1, 2, 3]]))
    rig.script(on("-a", time=0.5, error=0.25, run="slow"), on("-b", time=0.25, error=8, run="slow"))
    rule = "--accuracyAlgorithm=lInf", "--accuracyThreshold=0.125"
    summary = cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=*", "--loadInputs=samples", *rule, "--json")).json
    assert (summary["verdict"], len(rig.log("runs"))) == ("keep-default", 2 * FIRST_LOOK)
    assert f"its check was stopped after {FIRST_LOOK} of {SAMPLES} samples" in rig.rows("trial")[1]["error_message"]
    assert all(each["is_rough"] for each in summary["alternatives"]) and summary["alternatives"]

    cli("report", rig.cache, "--html=report.html", "--csv=trials.csv")
    assert "<td>~0.25</td>" in (rig.folder / "report.html").read_text()
    assert f",{SAMPLES - FIRST_LOOK}\n" in (rig.folder / "trials.csv").read_text()

    report = cli("report", rig.cache, "--accuracyThreshold=0.5", "--json").json
    assert [each["changes"] for each in report["ranking"] if each["passes"]] == [""]
    assert "Faster routes may pass too" in report["notes"][-1]

    summary = cli("run", "--continue", "--accuracyThreshold=0.5", "--json").json
    assert (summary["verdict"], summary["changes"]) == ("faster", {"-a": "on"})
    assert rig.builds[3:] == ["-a=on -b=off"]
    assert len(rig.log("runs")) == 2 * FIRST_LOOK + SAMPLES + SECOND_LOOK
