"""Every ε that is offered is one under which `tuner report` picks that route."""

from tests.tuner.reports.caches import RULE, timed, write_cache
from tuner.data.accuracy.result import Accuracy, Checked


def judged(changes, ratio, **losses):
    return timed(changes, ratio, accuracy=Checked(Accuracy(losses, samples=1)))


def offered(cli, cache):
    found = {each["epsilon"]: each["changes"] for each in cli("report", cache, "--json").json["alternatives"]}
    for epsilon, changes in found.items():
        picked = cli("report", cache, f"--accuracyThreshold={epsilon}", "--json").json["changes"]
        assert picked == dict([changes.split("=")])
    return found


def test_no_epsilon_is_offered_for_a_route_that_ruins_a_cache(cli, tmp_path):
    trials = [
        judged(changes, ratio, logits={"top1": top1}, present={"relL2": cache, "sliceL2": cache})
        for changes, ratio, top1, cache in (("", 1, 0, 0), ("-a=on", 0.5, 0.1, 0.1), ("-b=on", 0.25, 0, 0.7))
    ]
    cache = write_cache(tmp_path / "c", trials, settings={"accuracyAlgorithm": "top1", "accuracyThreshold": 0.02})
    assert offered(cli, cache) == {0.1: "-a=on"}
    assert cli("report", cache, f"--html={tmp_path}/page.html").code == 0


def test_a_route_that_is_more_accurate_than_the_model_is_offered_at_zero(cli, tmp_path):
    drops = (("", 1, 0), ("-a=on", 0.8, -0.02), ("-b=on", 0.6, -0.01), ("-c=on", 0.4, 0.01))
    trials = [judged(changes, ratio, logits={"drop": drop}) for changes, ratio, drop in drops]
    cache = write_cache(tmp_path / "c", trials, settings={"loadLabels": "labels.txt", "accuracyThreshold": 0.02})
    assert offered(cli, cache) == {0: "-b=on"}


def test_an_output_with_an_epsilon_of_its_own_keeps_to_it_under_every_one_that_is_offered(cli, tmp_path):
    rows = (("", 1, 0, 0), ("-a=on", 0.8, 0.001, 0.4), ("-b=on", 0.5, 0.05, 0.3), ("-c=on", 0.25, 0.06, 0.6))
    trials = [timed(changes, ratio, {"y": shared, "z": own}) for changes, ratio, shared, own in rows]
    rules = RULE | {"outputs": {"z": {"accuracyThreshold": 0.5}}}
    assert offered(cli, write_cache(tmp_path / "c", trials, settings=rules)) == {0.05: "-b=on"}
    assert (
        offered(cli, write_cache(tmp_path / "d", trials, settings=RULE | {"outputs": {"*": rules["outputs"]["z"]}}))
        == {}
    )
