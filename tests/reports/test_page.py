import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import robustkit
from robustkit.evaluation.gates import apply_gates
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS, ROOT
from tests.reports.helpers import CLASS_NAMES, MARKUP_NAMES

GREEN = "rgb(26, 127, 55)"
# A4 less the page margins is 688 pixels wide.
VIEWPORTS = [("screen", 1280), ("screen", 820), ("screen", 360), ("print", 688)]


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=flags) as browser:
        yield browser


def assert_no_overflow(page):
    """Only the tables of the details may scroll, and only on a screen."""
    for media, width in VIEWPORTS:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        selector = "body *" if media == "print" else "body *:not(.wide *)"
        overflowing_elements = page.eval_on_selector_all(
            selector,
            "elements => elements.filter(e => e.getBoundingClientRect().right > innerWidth).map(e => e.tagName)",
        )
        scroll_width = page.evaluate("document.documentElement.scrollWidth")
        assert (media, width, overflowing_elements, scroll_width) == (media, width, [], width)
        if media == "print":  # Closed sections are printed too.
            assert page.eval_on_selector_all("pre", "elements => elements.every(e => e.checkVisibility())")


def list_colors(page):
    return page.eval_on_selector_all("body *", "elements => elements.map(e => getComputedStyle(e).color)")


def test_page_opens_with_failed_gate_and_has_nothing_green(browser, evaluations):
    with browser.new_page() as page:
        page.goto(robustkit.report(evaluations / "before", "report.html").absolute().as_uri())
        assert page.locator("h1 + .outcome h2").inner_text() == "FAIL: 2 of 3 gates failed"
        assert page.locator(".gate b").all_inner_texts() == ["FAIL", "PASS", "FAIL"]
        assert GREEN not in list_colors(page)
        assert "✓" not in page.content()
        assert "these 8×8 pixel images by up to 25.5" in page.inner_text("body")
        assert page.locator(".example img").count() == 3


def test_comparison_page_keeps_names_as_text_at_every_width(browser, evaluations):
    with browser.new_page() as page:
        path = robustkit.report([evaluations / "before", evaluations / "after"], "report.html")
        page.goto(path.absolute().as_uri())
        assert [text[:4] for text in page.locator(".outcome h2").all_inner_texts()] == ["FAIL", "PASS"]
        assert GREEN in list_colors(page)
        image_names = page.locator('td[data-column="image"]').all_text_contents()
        assert len(image_names) > 16
        assert all((evaluations / "photos" / name).is_file() for name in image_names)
        assert set(page.locator('td[data-column="class"]').all_text_contents()) == set(CLASS_NAMES)
        assert page.locator("script, i, [onerror]").count() == 0
        assert_no_overflow(page)


@pytest.mark.parametrize(("threshold", "is_converged"), [(0.99, True), (0.5, False)])
def test_pass_with_too_few_images_or_warning_is_not_green(evaluations, threshold, is_converged):
    directory = Path(shutil.copytree(evaluations / "after", "after"))
    result = robustkit.Evaluation.open(directory)
    result.checks.append({"name": "convergence", "passed": is_converged, "message": ""})
    apply_gates(result, {"clean": threshold}).save(directory)
    page = robustkit.report(directory, "report.html", images=False).read_text()
    assert 'class="outcome uncertain"' in page
    assert ("PASS: 1 of 1 gate passed, but on too few images" in page) == is_converged


def test_page_without_images_keeps_names_and_provenance(evaluations):
    page = robustkit.report(evaluations / "before", "report.html", images=False).read_text()
    provenance = robustkit.Evaluation.open(evaluations / "before").provenance
    assert "image/png" not in page
    for text in (".png", "darker", provenance["date"], provenance["model_fingerprint"], provenance["data_fingerprint"]):
        assert text in page


def test_page_states_what_earlier_release_did_not_record():
    paths = sorted(ROOT.glob("tests/stored/format-[12]/evaluations/*"))
    robustkit.report(paths, "report.html")
    for text in ("No gate was set", "does not rank its images", "recorded no date", "did not record the images"):
        assert text in Path("report.html").read_text()


@pytest.mark.parametrize("input_indices", [[0], [1], [2], [0, 1, 2]], ids=["run", "evaluation", "sweep", "together"])
def test_page_renders_in_browser_without_external_requests(browser, report_inputs, input_indices):
    path = robustkit.report([report_inputs[index] for index in input_indices], "report.html").absolute()
    with browser.new_page() as page:
        requests, console_messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(path.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert ([url for url in requests if not url.startswith("data:")], console_messages) == ([path.as_uri()], [])
        assert len(widths) >= 2 + 3 * 8
        assert all(widths)
        assert page.locator("script").count() == 0
        assert set(MARKUP_NAMES) <= set(page.locator("td").all_text_contents())
        assert "white-box, L∞ ε = " in page.locator(".main").first.inner_text()
        assert_no_overflow(page)


def test_page_renders_for_run_without_data(tmp_path):
    page = robustkit.report(robustkit.train(data=toy_images(), **QUICK_SETTINGS), "report.html").read_text()
    assert all(text in page for text in ("no test results", "No images", "image/svg+xml"))
