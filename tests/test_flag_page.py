"""The manual's page of flags says what the settings table says."""

from scripts.flag_page import PAGE, page


def test_the_page_of_flags_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "Rewrite it with `python -m scripts.flag_page`."
