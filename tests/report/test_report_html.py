import math
import re
from html import unescape
from html.parser import HTMLParser
from typing import get_args

import pytest
from synthetic_results import apart, fault, header, huge, named, result, tf32, trained

from divergence.report import html
from divergence.terms import RowStatus
from divergence.trace.result import Curves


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
    assert re.search(r'<tr class="diverged" id="row-2501"><td>2501</td>', page) and 'class="culprit' in page
    assert "left out of this page" in page


def test_nan_has_marks_of_its_own():
    page = html.render(huge(calls=4, findings=1))
    assert re.search(r'<path d="M0 0l1 1[^"]+" class="cross"', page) and "inf or NaN" in page


def test_the_histogram_counts_each_octave():
    page = html.render(result(fault(difference=apart(1e-4))))
    assert "0 ULP: 5 elements" in page and "1,024 to 2,047 ULP: 900 elements" in page


def test_a_finding_links_only_to_rows_that_the_page_kept():
    found = elements(html.render(huge(findings=2500)))
    ids = {f"#{given['id']}" for _, given in found if "id" in given}
    links = {given["href"] for _, given in found if "href" in given}
    assert "#row-2501" in links and links <= ids


def test_each_set_of_ulp_figures_says_which_error_it_describes():
    page = html.render(result(fault()))
    assert re.search(r"max 2,301 in float32; <a[^>]+>added error, on the same inputs<", page)
    assert ">Total ULP: median / p99 / max<" in page
    assert "added error, against float64" in html.render(result(fault(against_float64=True)))
    assert ">total error<" in html.render(result(fault(reason="amplified")))


def test_ulp_and_every_status_are_explained():
    page = html.render(result())
    assert [term for term in ("ULP", *get_args(RowStatus)) if f"<dt>{term}</dt>" not in page] == []


def test_a_flag_shows_only_for_the_device_that_reads_it():
    def environment(second):
        made = result(header=header(second=second, tf32="off"))
        for side in made.header.sides:
            side.settings["cudnn.conv.fp32_precision"] = "tf32"
        return html.render(made)

    assert "fp32_precision" not in environment("cpu+tf32=emulate")
    assert "<tr><td>cudnn.conv.fp32_precision</td><td>not used</td><td>tf32</td>" in environment("cuda")


@pytest.mark.parametrize(
    ("losses", "tick"),
    [
        ([-3.0, 0.0, 4.0], "-2"),
        ([2.0] * 3, "2"),
        ([1.0, 1e308, -1e308], "0"),
        ([1.0, math.nan, None], "inf/NaN"),
    ],
)
def test_any_loss_has_a_place_on_its_axis(losses, tick):
    page = html.render(result(rows=[], curves=Curves([0, 1, 2], (losses, losses))))
    heights = [float(given["y"]) for _, given in elements(page) if given.get("class") == "mark"]
    assert len(heights) == 3 - losses.count(None) and all(0 < y < 190 for y in heights)
    assert f'class="end">{tick}</text>' in page
