"""The HTML page in a real browser, on a desktop with a mouse and on a phone with touch."""

import shutil
from dataclasses import replace

import pytest
from synthetic_results import fault, named, result, tf32, trained

from divergence.report import html

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
expect = playwright.expect
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="the browser tests need Chromium or Chrome on the PATH")

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True},
}
desktop_only = pytest.mark.parametrize("screen", ["desktop"], indirect=True)
phone_only = pytest.mark.parametrize("screen", ["phone"], indirect=True)

KINDS = ("convolution", "normalization", "activation")
NAMES = [f"resnet.encoder.stages.{n // 45}.layers.{n // 3}.layer.{KINDS[n % 3]}" for n in range(175)]
RESNET = result(tf32(layer=NAMES[0], layers=NAMES[:162:3]), names=NAMES)
SMALL = result(tf32(), fault())
LOSSES = [2 - n / 100 for n in range(100)], [2.5 - n / 100 for n in range(100)]
TRAINED = replace(trained(), curves=replace(trained().curves, losses=LOSSES))


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER)


@pytest.fixture(scope="module", params=SCREENS)
def screen(request, browser):
    with browser.new_context(
        **SCREENS[request.param], permissions=["clipboard-read", "clipboard-write"]
    ) as made:
        yield made


@pytest.fixture
def visit(screen, tmp_path):
    """Opens a result's page, which may neither fetch anything nor raise an error."""
    page, complaints = screen.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))

    def open_page(made):
        (tmp_path / "report.html").write_text(html.render(made), "utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_page
    page.close()
    assert complaints == []


def centre(shape):
    return shape.evaluate("""(shape) => {
        shape.closest(".plot").scrollIntoView({block: "center"});
        const box = shape.getBoundingClientRect();
        return [box.left + box.width / 2, box.top + box.height / 2];
    }""")


def choose(page, x, y):
    (page.touchscreen.tap if page.viewport_size["width"] < 600 else page.mouse.click)(x, y)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def shown_rows(page):
    return page.locator("#rows tbody tr:not([hidden])")


@desktop_only
def test_the_first_screen_holds_the_chart(visit):
    page = visit(SMALL)
    expect(page.locator("#chart")).to_be_in_viewport(ratio=1)
    assert centre(page.locator(".mark .fault").first)[1] < centre(page.locator(".mark .own").first)[1]


@desktop_only
def test_every_part_of_a_marker_names_its_own_layer(visit):
    page = visit(RESNET)
    x, y = centre(page.locator("[data-row=row-91] .fault"))
    for across, down in ((0, -4), (-3, 3), (3, 3)):
        page.mouse.move(x + across, y + down)
        expect(page.locator("#chart output")).to_contain_text(f"{NAMES[90]}, forward: diverged")


@desktop_only
def test_pointing_at_the_line_names_the_layer_of_that_column(visit):
    page = visit(SMALL)
    (_, top), (x, _) = (centre(page.locator(f"[data-row=row-{n}] > *")) for n in (4, 5))
    page.mouse.move(x, top)  # the line is as high there as the fault's mark beside it
    expect(page.locator("#chart output")).to_contain_text("block2.act, forward")


@desktop_only
def test_a_click_holds_the_readout_until_the_next(visit):
    page = visit(SMALL)
    stem, head = (centre(page.locator(f"[data-row=row-{n}] > *")) for n in (1, 6))
    for expected in ("stem, forward", "head, forward"):
        page.mouse.click(*stem)
        page.mouse.move(*head)
        expect(page.locator("#chart output")).to_contain_text(expected)


def test_a_marker_can_be_read_copied_and_followed_to_its_row(visit):
    page = visit(RESNET)
    x, y = centre(page.locator("[data-row=row-91] .fault"))
    choose(page, x, y - 6)
    expect(page.locator("#chart output")).to_be_in_viewport(ratio=1)
    page.locator("#chart").get_by_text("Copy").click()
    assert clipboard(page) == f"{NAMES[90]}, forward: diverged; adds 1.0e-04, total 1.0e-04, limit 7.6e-06"
    page.locator("#chart").get_by_label("Next mark").click()
    page.locator("#chart").get_by_text("Show row").click()
    expect(page.locator("tr:target")).to_contain_text(NAMES[91])
    expect(page.locator("tr:target")).to_be_in_viewport(ratio=0.9)


@phone_only
def test_a_finger_drags_along_the_marks(visit):
    page = visit(SMALL)
    (start, y), (end, _) = (centre(page.locator(f"[data-row=row-{n}] > *")) for n in (1, 6))
    touch = page.context.new_cdp_session(page)
    for kind, x in (("touchStart", start), ("touchMove", (start + end) / 2), ("touchMove", end)):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    expect(page.locator("#chart output")).to_contain_text("head, forward")


def test_the_keyboard_walks_the_marks(visit):
    page = visit(RESNET)
    page.locator("#answer button").focus()
    page.keyboard.press("Tab")
    for key, n in (("End", 174), ("PageUp", 159), ("Home", 0), ("ArrowRight", 1), ("PageDown", 3)):
        page.keyboard.press(key)
        expect(page.locator("#chart output")).to_contain_text(f"{NAMES[n]}, forward")
    page.keyboard.press("Control+c")
    assert clipboard(page).startswith(NAMES[3])
    page.keyboard.press("Enter")
    expect(page.locator("#row-4")).to_be_focused()


def test_a_findings_layers_are_folded_and_lead_past_the_filter_to_their_rows(visit):
    page = visit(RESNET)
    page.fill("#filter", "activation")
    last = page.locator("#finding-1").get_by_text(NAMES[159])
    expect(last).to_be_hidden()
    page.get_by_text("54 layers with this cause").click()
    last.click()
    expect(page.locator("#row-160")).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#filter")).to_have_value("")
    page.go_back()
    expect(page.locator("#filter")).to_have_value("activation")
    expect(shown_rows(page)).to_have_count(116)


def test_the_chart_leads_to_a_finding_and_that_to_its_row(visit):
    page = visit(SMALL)
    page.locator(".culprit", has_text="kernel").click()
    expect(page.locator("#finding-2 > summary")).to_be_in_viewport()
    page.locator("#finding-2").get_by_text("row 4").click()
    expect(page.locator("tr:target")).to_contain_text("block2.conv")


@pytest.mark.parametrize("way", ["back", "reload"])
def test_the_filter_and_its_rows_come_back_together(visit, way):
    page = visit(SMALL)
    expect(shown_rows(page)).to_have_count(14)
    page.fill("#filter", "BLOCK2")
    expect(shown_rows(page)).to_have_count(4)
    page.select_option("#pass", "forward")
    page.select_option("#status", "diverged")
    if way == "back":
        page.goto("about:blank")
        page.go_back()
    else:
        page.reload()
    expect(page.locator("#tally")).to_have_text("1 of 14 rows")
    assert shown_rows(page).count() == 1
    assert [page.input_value(f"#{name}") for name in ("filter", "pass", "status")] == [
        "BLOCK2", "forward", "diverged",
    ]  # fmt: skip


def test_a_training_has_step_ticks_losses_and_each_steps_figures(visit):
    page = visit(TRAINED)
    for plot in page.locator("#curves .plot").all():
        assert plot.locator(".middle").all_text_contents() == ["0", "20", "40", "60", "80"]
    x, y = centre(page.locator("#curves [data-row=step-40] .dot").first)
    choose(page, x, y - 30)
    expect(page.locator("#curves output")).to_contain_text(
        "step 40: loss on cpu 1.6, loss on cuda 2.1, loss gap"
    )
    page.locator("#curves").get_by_text("Show row").click()
    expect(page.locator("#step-40")).to_be_in_viewport(ratio=0.9)
    assert page.locator("#step-40 td").all_text_contents()[:3] == ["40", "1.6", "2.1"]


def test_text_is_legible_and_nothing_scrolls_sideways(visit):
    page = visit(replace(RESNET, curves=TRAINED.curves))
    page.get_by_text("Figures for each step").click()
    width = page.viewport_size["width"]
    boxes = page.locator(".plot text").evaluate_all(
        "(all) => all.map((t) => t.getBoundingClientRect().toJSON())"
    )
    assert boxes and all(box["height"] >= 11 and box["left"] >= 0 and box["right"] <= width for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    spare = page.locator(".scroll").evaluate_all("(all) => all.map((s) => s.scrollWidth - s.clientWidth)")
    assert set(spare) == {0}


@desktop_only
def test_a_pooled_mark_whose_row_is_left_out_has_no_link(visit, monkeypatch):
    monkeypatch.setattr(html.sections, "_ROWS", 9)
    page = visit(result(fault("conv0"), names=[f"conv{n}" for n in range(800)]))
    page.locator("#chart .plot").last.press("End")
    expect(page.locator("#chart output")).to_contain_text("the worst of 2 calls")
    expect(page.locator("#chart").get_by_text("Show row")).to_be_hidden()


@desktop_only
def test_a_name_stays_text_in_the_readout(visit):
    page = visit(named("<b>bold</b>"))
    page.locator("#chart .plot").first.press("Home")
    expect(page.locator("#chart output")).to_contain_text("<b>bold</b>, forward")


def test_the_theme_turns_and_the_fix_copies(visit):
    page = visit(SMALL)
    for scheme in ("dark", "light"):
        page.click("#theme")
        expect(page.locator("html")).to_have_css("color-scheme", scheme)
    page.click("#answer button")
    assert clipboard(page) == "torch.backends.cudnn.enabled = False"
