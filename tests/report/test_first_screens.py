"""A real result of each kind: its first screen says what is broken, where, and what to do, in plain words."""

import re
import shutil
import sys

import pytest

from divergence import cli
from divergence.report import html, markdown, terminal
from tests.support import gallery

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [
    pytest.mark.skipif(not BROWSER, reason="the browser tests need Chromium or Chrome on the PATH"),
    pytest.mark.skipif(sys.platform != "linux", reason="starts ranks as Linux does"),
    pytest.mark.filterwarnings("ignore"),
]
PRIVATE_WORDS = re.compile(r"\b(side [01]|set-up|own error|built.up|light step|watching|leans?)\b", re.I)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER)


def in_one_line(text):
    return " ".join(text.replace("`", "").replace("\\", "").split()).lower()


@pytest.mark.parametrize("kind", gallery.KINDS)
def test_the_first_screen_answers_in_every_format(kind, here, browser):
    make, words = gallery.KINDS[kind]
    result = make()
    (here / "report.html").write_text(html.render(result), "utf-8")
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        errors = []
        page.on("pageerror", errors.append)
        page.goto((here / "report.html").as_uri())
        top = page.locator("header, #answer")
        for part in top.all():
            playwright.expect(part).to_be_in_viewport(ratio=1)
        in_a_browser = " ".join(top.all_inner_texts())
        assert not PRIVATE_WORDS.search(page.inner_text("main"))
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert set(
            page.locator(".whole").evaluate_all("(all) => all.map((f) => f.getClientRects().length)")
        ) <= {0, 1}
    screens = [terminal.plain(result), markdown.render(result).partition("\n### ")[0], in_a_browser]
    for screen in screens:
        assert [word for word in words if word.lower() not in in_one_line(screen)] == [], screen
        assert not PRIVATE_WORDS.search(screen)
    assert "..." not in screens[0] and errors == []


def test_a_written_report_is_named_and_not_suggested(here, capsys):
    gallery.healthy()
    assert cli.run(["report", "result.h5", "--html", "page.html"]) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].split() == ["Wrote", "page.html"] and "--html" not in printed
    assert len(printed.splitlines()) <= 7 and "backward" not in printed


def test_the_layer_table_has_each_counterpart_and_both_source_lines(here, browser):
    (here / "report.html").write_text(html.render(gallery.two_models()), "utf-8")
    with browser.new_page() as page:
        page.goto((here / "report.html").as_uri())
        pair = page.locator("#rows tr", has_text="blocks.1.up").first.locator("td").last
        assert "layers.1.w1" in pair.inner_text()
        own, other = pair.locator("small").all_inner_texts()
        assert "self.up(" in own and "self.w1(" in other
