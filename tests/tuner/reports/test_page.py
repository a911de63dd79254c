"""The page, in Chromium."""

import shutil

import pytest

from tests.tuner.reports.caches import HOSTILE, hostile_cache, timed, write_cache, write_long_cache

OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def open_report(browser, cli, tmp_path):
    """Whatever a test does, the page must ask for nothing but itself, and log no error or breach of its policy."""
    path, events = tmp_path / "report.html", []

    def open_report(cache, **options):
        assert cli("report", cache, "--html", path).code == 0
        page = browser.new_page(**options)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.goto(path.as_uri())
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert events == [path.as_uri()]


def column(page, number):
    return page.locator(f"tbody tr:visible td:nth-child({number})").all_text_contents()


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_it_shows_the_verdict_and_the_charts(open_report, finished):
    page = open_report(finished)
    assert "1.240× the default's speed (95% interval 1.220 to 1.260)" in page.inner_text("#verdict h2")
    assert "Simulated GPU" in page.inner_text("#environment")
    assert page.locator("#effects code").first.inner_text() == "-b=on"
    assert page.locator("#progress circle").count() == 6

    dots = {n: centre(page.locator("#trade-off circle", has_text=f"Trial {n}:")) for n in (0, 1, 2, 3, 4, 7)}
    dots["ε"] = centre(page.locator("#trade-off line.limit"))
    assert sorted(dots, key=lambda name: dots[name][0]) == [0, 1, 3, "ε", 2, 4, 7]
    del dots["ε"]
    assert sorted(dots, key=lambda name: dots[name][1]) == [7, 4, 2, 1, 0, 3]
    assert page.locator("#trade-off circle.pick").text_content().startswith("Trial 1:")


def test_the_table_sorts_with_empty_cells_last(open_report, finished):
    page = open_report(finished)
    page.click("th:has-text('Speed-up')")
    assert column(page, 3) == ["10.000×", "2.500×", "2.000×", "1.250×", "1.000×", "0.800×", "", ""]
    page.click("th:has-text('Speed-up')")
    assert column(page, 3) == ["0.800×", "1.000×", "1.250×", "2.000×", "2.500×", "10.000×", "", ""]
    page.click("th:has-text('Loss')")
    assert column(page, 5) == ["0", "0.001", "0.002", "0.031", "0.2", "nan", "", ""]
    page.fill("#trials input", "TACTIC -b=on")
    assert column(page, 2) == ["6"]


def test_a_long_table_keeps_every_change_within_reach(open_report, cli, tmp_path):
    cache = write_long_cache(tmp_path / "long.jsonl", 200, 20)
    ranking = cli("report", cache, "--json").json["ranking"]
    page = open_report(cache)
    assert len(column(page, 1)) == 25
    page.click("#more")
    assert column(page, 2) == [str(each["iter"]) for each in ranking[:100]]
    page.click("tbody tr:first-child button")
    assert sorted(column(page, 9)[0].split()) == sorted(ranking[0]["changes"].split())
    page.fill("#trials input", "some_knob_19=on")
    assert f"of {sum('some_knob_19=on' in each['changes'] for each in ranking)} shown" in page.inner_text("#count")


def test_users_text_stays_text_and_fits_a_phone(open_report, tmp_path):
    page = open_report(hostile_cache(tmp_path), viewport={"width": 360, "height": 740})
    page.click("tbody button")
    page.click("#effects li summary")
    assert page.locator("img, body b:not(.effects b)").count() == 0
    assert page.locator("script").count() == 2
    for section in ("verdict", "effects", "failures", "trials", "environment"):
        assert HOSTILE.split()[0] in page.inner_text(f"#{section}")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_reads_in_the_dark_and_without_scripts(open_report, finished):
    page = open_report(finished, color_scheme="dark", java_script_enabled=False)
    assert len(column(page, 1)) == 8
    colours = "body => ['backgroundColor', 'color'].map(name => Number(getComputedStyle(body)[name].match(/\\d+/)[0]))"
    background, ink = page.locator("body").evaluate(colours)
    assert background < 50 and ink > 200


def test_its_policy_stops_a_script_that_got_in(browser, cli, finished, tmp_path):
    path = tmp_path / "report.html"
    cli("report", finished, "--html", path)
    path.write_text(path.read_text().replace("</main>", "</main><script>document.title = 'ran'</script>"))
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert page.title() == "model.onnx: tuning report"


def test_an_expressions_comments_do_not_run_into_its_terms(open_report, tmp_path):
    cache = write_cache(tmp_path / "sweep.jsonl", [timed("", 1)], tuning_expr="# -c=*\n-a=* # mine\n-b=*")
    assert "-a=* -b=*" in open_report(cache).locator("#environment dd").all_inner_texts()
