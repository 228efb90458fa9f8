import json
import os
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser

import pytest
from synthetic_results import apart, fault, huge, named, result, tf32, trained

from divergence.report import html


def elements(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, dict(attributes)))
    parser.feed(page)
    return found


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", '"><img src=x>', "</title></svg><!--"])
def test_a_name_stays_text(name):
    def shape(page):
        return [(tag, sorted(attributes)) for tag, attributes in elements(page)]

    page = html.render(named(name))
    assert shape(page) == shape(html.render(named("plain")))
    assert name in unescape(page)


def test_the_page_loads_nothing():
    page = html.render(result(tf32(), fault(), curves=trained().curves))
    addresses = [
        value for _, given in elements(page) for key, value in given.items() if key in ("src", "href")
    ]
    ids = {f"#{given['id']}" for _, given in elements(page) if "id" in given}
    assert addresses and set(addresses) <= ids
    assert "url(" not in page and "@import" not in page and "default-src 'none'" in unescape(page)


def test_a_model_of_resnet_50s_size_is_whole_and_small():
    names = [f"resnet.encoder.stages.{n // 70}.layers.{n}.layer.convolution" for n in range(290)]
    page = html.render(result(fault(names[99]), names=names))
    assert len(page.encode()) < 500_000 and "left out" not in page


@pytest.mark.parametrize("filler", ["encoder.block.", "&&&&"])
def test_5000_calls_are_bounded_and_keep_the_culprit(filler):
    page = html.render(huge(filler=filler))
    assert len(page.encode()) < (2_000_000 if filler.startswith("e") else 4_000_000)
    assert re.search(r'<tr class="diverged"><td>2501</td>', page) and 'class="culprit' in page
    assert "left out of this page" in page


def test_nan_has_marks_of_its_own():
    page = html.render(huge(calls=4, findings=1))
    assert re.search(r'<path d="M0 0l1 1[^"]+" class="cross"', page) and "inf or NaN" in page


def test_the_histogram_counts_each_octave():
    page = html.render(result(fault(difference=apart(1e-4))))
    assert "0 ULP: 5 elements" in page and "1,024 to 2,047 ULP: 900 elements" in page


PROBE = """
const page = document.querySelector("iframe").contentDocument, view = page.defaultView;
const find = (selector) => page.querySelector(selector);
const box = (selector) => find(selector).getBoundingClientRect();
const rows = () => [...page.querySelectorAll("#rows tbody tr")].filter((row) => row.offsetHeight).length;
const background = () => view.getComputedStyle(page.body).backgroundColor;
function choose(selector, value) {
  find(selector).value = value;
  find(selector).dispatchEvent(new view.Event("input", {bubbles: true}));
  return rows();
}
const seen = {chart: box("#chart").bottom, width: page.documentElement.scrollWidth};
seen.backgrounds = [background()];
seen.fault = box(".panels .fault:not(.tf32)").top;
seen.healthy = box(".panels .own").top;
seen.rows = [rows(), choose("#filter", "BLOCK2"), choose("#pass", "forward"), choose("#status", "diverged")];
find("#theme").click();
seen.backgrounds.push(background());
document.body.textContent = JSON.stringify(seen);
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(tmp_path):
    (tmp_path / "report.html").write_text(html.render(result(tf32(), fault())), "utf-8")
    frame = '<iframe src="report.html" width="1280" height="800"></iframe>'
    (tmp_path / "probe.html").write_text(f"<body>{frame}<script>onload = () => {{{PROBE}}}</script>")
    command = [
        "chromium",
        "--headless",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += ["--disable-background-networking", "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(re.search(r"<body>(\{.*\})</body>", dom)[1])
    assert seen["chart"] <= 800 and seen["width"] <= 1280
    assert seen["fault"] < seen["healthy"]
    assert seen["rows"] == [14, 4, 2, 1]
    assert sorted(int(re.search(r"\d+", colour)[0]) > 128 for colour in seen["backgrounds"]) == [False, True]
