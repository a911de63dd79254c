"""Each of trtexec's flags is acted on, accepted with a note or refused with a reason, as the manual says."""

from tests.tuner.backends.trt.flag_table import NAMES, PAGE, TABLE, refused, table
from tuner.settings.arguments import is_taken
from tuner.settings.trtexec import NO_EFFECT, REFUSED, explain


def test_none_of_the_129_is_unknown_and_at_most_40_are_refused():
    assert len(NAMES) == len(set(NAMES)) == 129
    assert [name for name in refused() if not explain(name)] == []
    assert len(refused()) <= 40


def test_no_flag_has_two_explanations():
    names = [*" ".join(REFUSED).split(), *NO_EFFECT]
    assert len(names) == len(set(names)) and not any(map(is_taken, NO_EFFECT))
    assert explain("load") is None and explain("") is None


def test_the_manuals_table_is_the_codes():
    written = TABLE.search(PAGE.read_text(encoding="utf-8"))[0]
    assert written == table(), "Rewrite it with `python -m tests.tuner.backends.trt.flag_table`."
