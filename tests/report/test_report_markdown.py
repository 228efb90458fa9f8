from html import unescape

import pytest
from markdown_it import MarkdownIt
from synthetic_results import fault, huge, named, result

from divergence.report import markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def structure(text):
    """Every element of the page but text and code."""
    tokens = [inner for token in PARSER.parse(text) for inner in (token, *(token.children or ()))]
    return [token.type for token in tokens if token.type not in ("text", "code_inline")]


@pytest.mark.parametrize(
    "name",
    [
        "<script>",
        "a|b",
        "[red]",
        "[a](b)",
        "`a`",
        "```",
        "__init__",
        "*a* ~~b~~",
        "# a",
        "1. a",
        "&amp;",
        "a\\",
    ],
)
def test_a_name_stays_text(name):
    text = markdown.render(named(name))
    assert structure(text) == structure(markdown.render(named("plain")))
    assert f"<td><code>{name}</code></td>" in unescape(PARSER.render(text))
    assert f"<li>{name}</li>" in unescape(PARSER.render(text))


def test_a_newline_starts_no_block():
    assert structure(markdown.render(named("a\n\n# b"))) == structure(markdown.render(named("plain")))


def test_nobody_is_notified():
    text = markdown.render(result(notes=["ask @someone about #12"]))
    assert "ask `@someone` about `#12`" in text


def test_both_environments_and_the_command():
    text = markdown.render(result(fault()))
    assert "| **torch** (differs) | 2.13.0 | 2.11.0 |" in text and "| python | 3.11.7 | 3.11.7 |" in text
    assert "```sh\ndivergence compare net.pt\n```" in text


@pytest.mark.parametrize("filler", ["encoder.block.", "|`*<", "\U0001f600\U0001f600", "\u0301" * 400])
def test_any_model_fits_an_issue(filler):
    text = markdown.render(huge(calls=400, filler=filler))
    assert len(text.encode("utf-16-le")) // 2 < 65_536
    assert "more left out" in text and "### Command" in text
