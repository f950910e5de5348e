"""The page in headless Chromium, which is looked for on PATH or in CHROMIUM."""

import os
import shutil

import pytest
from runs import MARKUP, record, write

from onnxconform.cli import main

pytestmark = pytest.mark.extended

RECORDS = [
    record("TestA::test_add", operators={"Add": ["float32"], "Concat": ["float16"]}),
    record("TestA::test_add", exporter="torchscript"),
    record("TestA::test_roll"),
    record(
        "TestA::test_roll",
        "mismatch",
        "torchscript",
        message="out: 3 of 3 values differ\n  worst at [0]",
        repeat="pytest -k roll",
        operators={"aten.roll": ["int64"], "Slice": ["int64"], "Concat": ["int64"]},
    ),
    record("TestB::test_sum", "no_kernel", blame="runtime", known=True, message="no ReduceSum"),
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser, tmp_path):
    """Offline; and a script's error, a blocked resource or any request fails the test."""
    context, troubles = browser.new_context(offline=True), []
    file = tmp_path / "report.html"

    def open_page(records):
        main(["report", write(tmp_path / "r", *records), "--html", str(file)])
        page = context.new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda asked: asked.url == file.as_uri() or troubles.append(asked.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert troubles == []


def cases(page):
    return page.locator("#matrix tbody th").all_text_contents()


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel")


def test_it_leads_with_verdicts_and_wrong_results_in_words(opened):
    page = opened(RECORDS)
    assert page.locator("main h2").all_text_contents() == [
        "Verdicts",
        "New failures: 1",
        "Known failures: 1",
        "Operators",
        "Cases",
    ]
    assert page.locator(".counts").first.inner_text().split()[1:] == [
        "1",
        "known",
        "no_kernel",
        "\N{CHECK MARK}",
        "2",
        "pass",
    ]
    new, passed = (span.bounding_box() for span in page.locator(".bar").last.locator("span").all())
    assert passed["x"] - (new["x"] + new["width"]) > 8
    assert "3 of 3 values differ" in page.locator("#new li").inner_text()
    assert cases(page) == ["TestA::test_roll", "TestA::test_add", "TestB::test_sum"]
    assert page.locator("#matrix button.new").inner_text() == "\N{NOT EQUAL TO} mismatch!"


def test_search_looks_in_cases_and_messages(opened):
    page = opened(RECORDS)
    for words, found in (("ADD", "TestA::test_add"), ("testb reducesum", "TestB::test_sum")):
        page.fill("#search", words)
        assert cases(page) == [found]
    page.fill("#search", "(*")
    assert page.inner_text("#status") == "No case matches"


def test_filters_hold_for_one_and_the_same_result(opened):
    page = opened(RECORDS)
    page.select_option("#verdict", "failed")
    assert cases(page) == ["TestA::test_roll", "TestB::test_sum"]
    page.select_option("#blame", "runtime")
    assert cases(page) == ["TestB::test_sum"]
    page.select_option("#verdict", "mismatch")
    assert cases(page) == []
    page.click("#new li button")
    assert cases(page) == ["TestA::test_roll"]


def test_a_cause_and_an_operator_lead_to_their_cases(opened):
    page = opened(RECORDS)
    page.click("#known summary")
    page.click("#known li button")
    assert cases(page) == ["TestB::test_sum"]
    first_row = page.locator("#operators tbody tr").first.inner_text().split()
    assert first_row == ["aten.roll", "\N{NOT EQUAL TO}", "1", "mismatch", "(int64)"]
    page.click("#operators button:text-is('Concat')")
    assert cases(page) == ["TestA::test_roll", "TestA::test_add"]


def test_details_are_reached_by_keyboard_alone(opened):
    page = opened(RECORDS)
    page.keyboard.press("/")
    page.keyboard.type("testa")
    for key in ("Tab",) * 5:
        page.keyboard.press(key)
    assert focused(page) == "pass on dynamo-opset20"
    for key in ("ArrowDown", "ArrowRight", "ArrowUp", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#details-message") == RECORDS[3].message
    assert page.inner_text("#details-repeat") == "pytest -k roll"
    page.keyboard.press("Escape")
    assert not page.is_visible("#details")
    assert focused(page) == "new mismatch (blame: exporter) on torchscript-opset20"


def test_markup_stays_text_everywhere(opened):
    page = opened(
        [
            record(
                MARKUP,
                "mismatch",
                MARKUP,
                message=MARKUP,
                repeat=MARKUP,
                operators={MARKUP: [MARKUP]},
            )
        ]
    )
    page.click("#new li button")
    page.keyboard.press("Enter")
    places = (
        "#verdicts h3",
        "#operators tbody th",
        "#matrix tbody th",
        "#details-message",
        "#details-repeat",
    )
    for place in places:
        assert page.text_content(place).startswith(MARKUP[:-6])
    assert page.locator("img").count() == 0
    assert page.title() == "ONNX conformance"


def test_a_hundred_thousand_results_make_a_small_document(opened):
    page = opened(
        record(f"TestA::test[{case:04}]", "crash" if case == 4321 else "pass", opset=opset)
        for case in range(5000)
        for opset in range(1, 21)
    )
    assert page.locator("*").count() < 5000
    assert page.inner_text("#status") == "1 to 100 of 5,000 cases"
    page.click("#next")
    assert cases(page)[0] == "TestA::test[0099]"
    page.select_option("#verdict", "crash")
    assert cases(page) == ["TestA::test[4321]"]
