import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from tuner.core.errors import TunerError
from tuner.core.plain import from_plain, to_json
from tuner.data.accuracy.gate import Gate, check_settings, make_gate
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.table import ELEMENTWISE
from tuner.settings.forms import read_settings

INF, NAN = math.inf, math.nan
COS = {"accuracyAlgorithm": "cos", "accuracyThreshold": 0.01}
FUNCTION = {"accuracyFunction": "losses:mine", "accuracyThreshold": 0.5}


def scored(custom=None, fault=None, **outputs):
    return Accuracy({name: dict.fromkeys(ELEMENTWISE, loss) for name, loss in outputs.items()}, custom, fault)


def gate(default=None, reduced=False, **flags):
    settings = read_settings(flags, Path("/"))
    check_settings(settings)
    return make_gate(settings, default, reduced)


@pytest.mark.parametrize("epsilon", [0, 5e-324, 0.1, 3, 1e308, INF])
def test_passing_share_and_reason_agree_at_the_edge(epsilon):
    judge = gate(accuracyAlgorithm="lInf", accuracyThreshold=epsilon)
    for loss in (0, epsilon, math.nextafter(epsilon, INF), math.nextafter(epsilon, 0), INF, NAN):
        accuracy = scored(y=loss)
        verdicts = {judge.passes(accuracy), judge.share(accuracy) <= 1, judge.why(accuracy) is None}
        assert verdicts == {loss <= epsilon}
        assert judge.share(accuracy) >= 0


def test_a_fault_fails_under_any_epsilon():
    judge, accuracy = gate(accuracyThreshold="inf"), scored(y=0, fault="wrong shape")
    assert (judge.passes(accuracy), judge.share(accuracy), judge.why(accuracy)) == (False, INF, "wrong shape")


def test_the_worst_output_is_named():
    judge, accuracy = gate(**COS), scored(a=0.02, b=0.04, c=0)
    assert judge.share(accuracy) == 4
    assert judge.why(accuracy) == "the cos loss of 'b' is 0.04, above ε = 0.01"
    assert "0.010001" in judge.why(scored(a=0.010001))
    assert (judge.describe(), gate(accuracyThreshold=0).describe()) == ("cos ≤ 0.01", "l0 ≤ 0")


@pytest.mark.parametrize(
    ("default", "reduced", "epsilon"),
    [
        (scored(y=1e-7), False, 1e-4),
        (scored(y=1e-7), True, 5e-3),
        (scored(y=0.01), True, 0.02),
        (None, False, 1e-4),
        (scored(y=NAN, fault="NaN"), False, 1e-4),
    ],
)
def test_with_no_epsilon_a_route_must_be_as_good_as_the_default(default, reduced, epsilon):
    assert gate(default, reduced) == Gate("relL2", epsilon)


def test_a_noisy_output_does_not_loosen_the_others():
    judge = gate(scored(noisy=0.04, exact=0))
    assert judge.passes(scored(noisy=0.08, exact=1e-4))
    assert not judge.passes(scored(noisy=0, exact=0.01))


def test_a_default_far_from_the_reference_needs_an_epsilon():
    default = scored(y=0.11, z=0)
    with pytest.raises(TunerError, match=r"'y'.*--accuracyThreshold"):
        gate(default)
    assert gate(default, outputs={"y": "ignore"}).passes(default)
    assert not gate(default, **COS).passes(default)


def test_a_loaded_engine_does_not_set_its_own_limit():
    for loss, passes in ((0.004, True), (0.08, False), (0.9, False)):
        assert gate(scored(y=loss), reduced=True, loadEngine="old.plan").passes(scored(y=loss)) == passes


def test_outputs_have_their_own_rules():
    rules = {"a": {"accuracyAlgorithm": "lInf"}, "b": {"accuracyThreshold": "inf"}, "c": "ignore"}
    judge = gate(**COS, outputs=rules)
    losses = {"a": {"cos": 9, "lInf": 0.005}, "b": {"cos": 2}, "c": {"cos": NAN}, "d": {"cos": 0.001}}
    assert judge.loss(Accuracy(losses)) == {"a": 0.005, "b": 2, "d": 0.001}
    assert judge.share(Accuracy(losses)) == 0.5
    assert judge.describe() == "cos ≤ 0.01 (a: lInf ≤ 0.01; b: cos ≤ inf; c: ignored)"
    assert from_plain(json.loads(to_json(judge)), Gate) == judge


def test_a_function_replaces_the_general_rule_but_not_an_outputs_own():
    judge = gate(**FUNCTION, outputs={"b": {"accuracyAlgorithm": "lInf", "accuracyThreshold": 0}})
    assert judge.algorithm == "custom"
    assert judge.loss(scored(0.25, a=NAN, b=0)) == {"b": 0, "(accuracyFunction)": 0.25}
    cases = [scored(0.25, a=NAN, b=0), scored(-1, b=0), scored(0.75, b=0), scored(0, b=1), scored(NAN), scored(b=0)]
    assert [judge.passes(case) for case in cases] == [True, True, False, False, False, False]
    assert "(accuracyFunction)" not in judge.loss(scored(0.25, **{"(accuracyFunction)": 0}))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"accuracyAlgorithm": "cos"}, "needs an ε"),
        ({"accuracyFunction": "a:b"}, "needs an ε"),
        (FUNCTION | COS, "only one"),
        ({"tunePrecision": True, "accuracyThreshold": 0.1}, "--tunePrecision"),
        ({"accuracyAlgorithm": "top1", "accuracyThreshold": 2}, "give 0.02,"),
        ({"accuracyAlgorithm": "top1", "accuracyThreshold": 98}, "give 0.02,"),
        ({"accuracyAlgorithm": "top1", "accuracyThreshold": 0.98}, "give 0.02,"),
        ({"accuracyAlgorithm": "cos", "accuracyThreshold": 0.999}, "give 0.001,"),
        ({"accuracyAlgorithm": "relL2", "accuracyThreshold": 1}, "give 0.01,"),
        ({"loadLabels": "labels.txt", "accuracyThreshold": 1}, "drop ≤ 1"),
        (COS | {"outputs": {"y": {"accuracyThreshold": 0.99}}}, "accuracyThreshold of 'y'"),
        ({"atol": 0}, "only to l0"),
        (COS | {"rtol": 0.1}, "only to l0"),
        ({"outputs": {"y": {"accuracyAlgorithm": "cos"}}}, "no ε"),
        (FUNCTION | {"outputs": {"y": {"accuracyAlgorithm": "cos"}}}, "no ε"),
        ({"outputs": {"y": {"accuracyThreshold": 0, "ignore": True}}}, "both ignored"),
    ],
)
def test_senseless_settings_are_refused(flags, words):
    with pytest.raises(TunerError, match=words):
        gate(**flags)


def test_tolerances_and_precision_are_accepted_where_they_apply():
    assert gate(atol=0.1, accuracyThreshold=0).algorithm == "l0"
    own = {"y": {"accuracyAlgorithm": "l0"}}
    assert gate(**COS, atol=0.1, outputs=own, tunePrecision=True).limits["y"].algorithm == "l0"
    assert gate(**FUNCTION, tunePrecision=True).epsilon == 0.5


def test_the_gate_loads_no_numpy():
    subprocess.run(
        [sys.executable, "-c", "import sys, tuner.data.accuracy.gate; assert 'numpy' not in sys.modules"], check=True
    )
