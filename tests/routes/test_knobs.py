import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routes import Knobs, RouteError, parse
from routes.knobs import Knob
from tests.routes.sweeps import KNOBS

TEXT = KNOBS.to_json()


def test_the_real_list_is_read_whole(tensorrt_knobs):
    assert (len(tensorrt_knobs), tensorrt_knobs.version) == (215, "2.21.55")
    assert sum(knob.open_ended for knob in tensorrt_knobs.values()) == 15
    assert Knobs.from_json(tensorrt_knobs.to_json()) == tensorrt_knobs


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n").replace("  ", "\t"),
        f'&&&& RUNNING [v11] {{x}}\n{{"level": "info"}}\n[I] {{"cut\n{TEXT}\n&&&& PASSED {{}}',
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(text):
    knobs = Knobs.from_json(text)
    assert (list(knobs.values()), knobs.version) == (list(KNOBS.values()), "2.21")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (Knobs().to_json(), "no knobs"),
        (TEXT[:200], "not valid JSON"),
        ('{"a":' * 100_000, "not valid JSON"),
        ("hello", "tuner_options"),
        (TEXT.encode("utf-16-le").decode(), "UTF-16"),
        (TEXT.replace('"default_value"', '"default"'), "default_value"),
        (TEXT.replace("[on|off]", "[on|"), "expected"),
        ('{"tuner_options": [3]}', "Entry 1"),
        (None, "must be text"),
    ],
    ids=range(10),
)
def test_a_bad_list_names_the_cause(text, cause):
    with pytest.raises(RouteError, match=cause):
        Knobs.from_json(text)


def test_open_ended_knobs_check_their_type():
    candidates = ["-1", "0", "7", "1.5", "on", str(2**31)]
    assert list(filter(KNOBS["-kgen:topk_algo"].allows, candidates)) == ["-1", "0", "7"]
    assert list(filter(KNOBS["-peep:max"].allows, candidates)) == ["0", "7"]
    assert Knob("-x", (), "1", open_ended=True, type_name="float").allows("1.5")


def test_joining_keeps_the_order_and_the_left_version():
    joined = KNOBS + Knobs([Knob("-new", ("a",), "a")], "9")
    assert (list(joined), joined.version) == ([*KNOBS, "-new"], "2.21")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("copy_ppg", ["-copy_ppg"]),
        ("-formats:ds", ["-formats:DS"]),
        ("PPG", ["-copy_ppg", "-copy_ppg_fwd"]),
        ("kgen:.*", ["-kgen:tiling", "-kgen:topk_algo"]),
        ("til|max$", ["-kgen:tiling", "-peep:max"]),
    ],
)
def test_matching(pattern, names):
    assert list(KNOBS.matching(pattern)) == names


def test_no_match_suggests_near_names():
    with pytest.raises(RouteError, match="Did you mean -conv_lowering"):
        KNOBS.matching("conv_lowring")


FIELD = st.one_of(st.none(), st.integers(), st.sampled_from(["-a", "-a=[0|1]", "int", "0"]), st.text("-a=[|]. 1"))
ENTRY = st.fixed_dictionaries(dict.fromkeys(["option", "allowed_values", "default_value", "help"], FIELD))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.one_of(st.text('{}[]":, a'), st.lists(ENTRY, max_size=2).map(lambda x: json.dumps({"tuner_options": x}))))
def test_any_text_gives_a_usable_list_or_our_error(text):
    try:
        knobs = Knobs.from_json(text)
        parse("-.*=*", knobs)
    except RouteError:
        return
    assert Knobs.from_json(knobs.to_json()) == knobs
