import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routes import Knobs, RouteError, make_search, parse
from routes.expression import MAX_EXPRESSION_LENGTH, literal_names, matching_knobs
from routes.knobs import Knob
from routes.patterns import NameMatcher
from tests.routes.sweeps import KNOBS

QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def test_the_baseline_has_fixed_values_and_defaults_even_unlisted_ones():
    space = parse("-kgen:tiling=[0|1] -copy_ppg=off -kgen:topk_algo=[16|+032]", KNOBS)
    assert str(space.baseline) == "-kgen:tiling=2 -copy_ppg=off -kgen:topk_algo=0"
    assert (space.choices, space.size) == ({"-kgen:tiling": ("0", "1"), "-kgen:topk_algo": ("16", "32")}, 4)


def test_an_empty_expression_is_one_empty_route():
    space = parse(" # nothing\n", KNOBS)
    assert (str(space.baseline), space.size) == ("", 1)


@pytest.mark.parametrize(
    ("expr", "names"),
    [
        ("-copy_ppg=*", ["-copy_ppg"]),
        ("-copy.ppg=*", ["-copy_ppg"]),
        ("-kgen:.*=*", ["-kgen:tiling"]),
        ("-COPY.*=*", ["-copy_ppg", "-copy_ppg_fwd"]),
        ("-(?!co).*=*", ["-kgen:tiling", "-formats:DS"]),
        ("-copy_ppg=off -copy.*=*", ["-copy_ppg_fwd"]),
        ("-copy.*=* -copy_ppg=off", ["-copy_ppg_fwd"]),
        ("-c.*=* -copy.*=off", ["-conv_lowering"]),
    ],
)
def test_patterns_match_whole_names_and_literals_override_them(expr, names):
    assert list(parse(expr, KNOBS).choices) == names


def test_a_list_under_a_pattern_keeps_what_each_knob_allows():
    choices = parse("-(kgen|formats):.*=[off|1|16]", KNOBS).choices
    assert choices == {"-kgen:tiling": ("1",), "-kgen:topk_algo": ("1", "16"), "-formats:DS": ("off",)}


def test_a_name_with_pattern_characters_is_taken_literally_first():
    knobs = Knobs(Knob(name, ("keep", "int8"), "keep") for name in ["-p:a.1", "-p:ab1"])
    assert list(parse("-p:a.1=*", knobs).choices) == ["-p:a.1"]


def test_route_files_may_have_comments_crlf_and_a_bom():
    saved = "\ufeff# Sweep\r\n\r\n\t-Conv_Lowering=[ ON | off ]  # -copy_ppg=off\r\n-formats:ds=Off\r\n"
    assert parse(saved, KNOBS) == parse("-conv_lowering=[on|off] -formats:DS=off", KNOBS)


@pytest.mark.parametrize("expr", ["-copy_ppg=on -copy_ppg=[on|off]", "-copy_ppg=on -COPY_PPG=on"])
def test_a_knob_cannot_be_named_twice(expr):
    with pytest.raises(RouteError, match="twice"):
        parse(expr, KNOBS)


@pytest.mark.parametrize("expr", ["-kgen:topk_algo=many", "-kgen:topk_algo=1.5", "-peep:max=-1"])
def test_fixed_integers_are_checked(expr):
    with pytest.raises(RouteError, match="does not take"):
        parse(expr, KNOBS)


@pytest.mark.parametrize(
    ("expr", "cause"),
    [
        ("-conv_lowring=on", "Did you mean -conv_lowering"),
        ("-tiling=1", "Did you mean -kgen:tiling"),
        ("-copy_ppg=maybe", "It takes [on|off]"),
        ("-copy_ppg=[on,off]", "Separate values with |"),
        ("-copy.*=[on|of]", "takes 'of'"),
        ("-copy_ppg=[on|ON]", "repeats 'on'"),
        ("-copy_ppg=[]", "empty"),
        ("-copy_ppg=[on|off", "brackets"),
        ("-copy_ppg=on|off", "brackets"),
        ("-copy_ppg = on", "no space around ="),
        ("\u2013copy_ppg=on", "plain dash"),
        ('"-copy_ppg=on"', "quotation mark"),
        ("-peep:max=*", "List the values"),
        ("-peep.*=*", "open-ended"),
        ("-*=*", "write .*"),
        ("-\0c\0", "UTF-16"),
        pytest.param(" " * (MAX_EXPRESSION_LENGTH + 1), "over 200,000", id="long"),
        pytest.param("-" + "(" * 1900 + ")" * 1900 + "=*", "usable pattern", id="deep"),
        ("-((.?){9999}){9999}=*", "too complex"),
        ("-" + "(" * 30 + "a" + "+)" * 30 + "=*", "too complex"),
        ("-a{999999999}=*", "too complex"),
    ],
)
def test_a_bad_expression_names_the_cause(expr, cause):
    with pytest.raises(RouteError, match=re.escape(cause)):
        parse(expr, KNOBS)


def test_a_pattern_that_backtracks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("routes.patterns.MAX_SECONDS", 0.05)
    with pytest.raises(RouteError, match="too complex"):
        NameMatcher(["-" + "a" * 60]).whole("(a|aa)+b?c")


def test_names_can_be_read_without_checking_them():
    expr = "-gone=1 -copy.*=maybe # -peep:max=1\n-COPY_PPG=*"
    assert literal_names(expr) == ["-gone", "-copy.*", "-COPY_PPG"]
    assert matching_knobs(literal_names(expr), KNOBS) == ["-copy_ppg", "-copy_ppg_fwd"]


PIECES = [*KNOBS, "-.*", "=*", "=[on|off]", "=1", "on", *"-=[]|*#( )\\{}?+\n1"]


@QUICK
@given(st.one_of(st.text(max_size=20), st.lists(st.sampled_from(PIECES), max_size=8).map("".join)))
def test_any_text_gives_allowed_routes_or_our_error(text):
    try:
        space = parse(text, KNOBS)
    except RouteError as error:
        assert "\n" not in str(error)
        return
    route = make_search("full", space).ask()
    assert all(KNOBS[name].allows(value) for name, value in route.items())
    assert parse(str(route), KNOBS).baseline == route
