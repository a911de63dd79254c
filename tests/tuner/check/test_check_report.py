"""Names and error messages stay text in every form of a report."""

import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.conftest import ROOT
from tuner.check.findings import CODES, CheckResult
from tuner.reports.check_report import as_json, as_junit, as_markdown, as_text

ODD = [
    '<b x="1">&amp;</b>]]>',
    "`a`` | *b* _c_ [d](e) ![f](g) @name #1 $x$ `",
    "one\n# two\r\n\x1b[2J\x00\u202e\ufffe\udc80",
]


def reported(text, code="crashed"):
    report = CheckResult(text, 0.05, route=text, backend="onnxruntime", loss={text: 0.5}, rule=text, changed=[text])
    report.against, report.against_speedup = text, 1.0
    report.add(code, text)
    return report


def spelled(text):
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@pytest.mark.parametrize("text", ODD, ids=["markup", "markdown", "controls"])
class TestOddText:
    def test_in_xml(self, text):
        case = ElementTree.fromstring(as_junit([reported(text)], strict=False).encode()).find("testsuite/testcase")
        assert [element.tag for element in case.iter()] == ["testcase", "failure", "system-out"]
        assert case.get("name") == case.find("failure").get("message") == spelled(text)

    def test_in_markdown(self, text):
        def tokens(text):
            blocks = MarkdownIt("commonmark").enable("table").parse(as_markdown([reported(text)]))
            return [token for block in blocks for token in block.children or [block]]

        assert [token.type for token in tokens(text)] == [token.type for token in tokens("plain")]
        spans = [token.content for token in tokens(text) if token.type == "code_inline"]
        assert len(spans) == 6 and all(spelled(text) in span for span in spans)

    def test_on_a_terminal(self, text):
        lines = as_text([reported(text)]).split("\n")
        assert len(lines) == 6 and all(line.isprintable() and spelled(text) in line for line in lines)

    def test_in_json(self, text):
        assert json.loads(as_json([reported(text)]))["reasons"] == [{"code": "crashed", "message": text, "file": text}]


@pytest.mark.parametrize(("strict", "failures", "skipped"), [(False, "1", "1"), (True, "2", "0")])
def test_junit_fails_the_same_files_as_the_exit_code(strict, failures, skipped):
    codes = ["default-caught-up", "timing-unclear", "inaccurate", "cannot-check"]
    suite = ElementTree.fromstring(as_junit([reported("a", code) for code in codes], strict).encode())[0]
    assert [suite.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["4", failures, skipped, "1"]


def test_the_text_warns_of_load_and_counts_the_verdicts():
    reports = [CheckResult("a", 0.05, cpu_load=0.6), CheckResult("b", 0.05), reported("c")]
    assert as_text(reports).count("Other programs took 60% of the CPU") == 1
    assert as_text(reports).endswith("3 route files: 2 pass, 1 regression")


def test_the_manual_gives_every_code_with_its_verdict_and_every_key():
    manual = (ROOT / "docs/ci.md").read_text()
    assert [code for code, verdict in CODES.items() if f"| `{code}` | {verdict} |" not in manual] == []
    assert [key for key in json.loads(as_json([reported("a")]))["files"][0] if f"`{key}`" not in manual] == []
