"""The report that pastes into a ticket."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from divergence.report import advice, catalogue, headline, overview, privacy, sides, tokens, wording
from divergence.report.text import count, cut, number, whole
from divergence.report.wording import Fact, FindingText
from divergence.trace.result import Curves, Result

LIMIT = 65_536  # characters in a GitHub issue
_DETAILED = 5
_MARKUP = re.compile(r"[\\`*\[\]<>|~$&{}]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|(?<=^\d)[.)](?= )")
_LINKING = re.compile(r"(@[\w-]+|#\d+|:[a-z_]{2,}:|www\.\w+)")  # would notify someone, or turn into a link


def render(result: Result) -> str:
    result = privacy.readable(result)
    # Every string is bounded, so the last and shortest form always fits.
    forms = (_document(result, most) for most in (60, 20, 6, 1))
    return next(text for text in forms if len(text.encode("utf-16-le")) < 2 * (LIMIT - 1))


def _text(text: str) -> str:
    parts = _LINKING.split(cut(text, 600))
    joined = "".join(_code(p) if n % 2 else _MARKUP.sub(r"\\\g<0>", p) for n, p in enumerate(parts))
    return _code(cut(text, 600)) if len(parts) > 1 and "" in parts[2:-1] else joined


def _code(text: str) -> str:
    text = cut(text, 600)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text else ""
    return f"{fence}{space}{text}{space}{fence}" if text.strip() else ""


def _fenced(language: str, lines: Sequence[str]) -> str:
    fence = "`" * max([3, *(len(run) + 1 for line in lines for run in re.findall("`+", line))])
    return "\n".join([fence + language, *lines, fence])


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]], hidden: int = 0) -> str:
    """Cells are Markdown already. A table takes a bar for its own even inside code."""

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in cells) + " |"

    lines = [line(heading), "|" + "---|" * len(heading), *map(line, rows)]
    return "\n".join(lines) + _more(hidden) if rows else ""


def _more(hidden: int) -> str:
    return f"\n\n{hidden:,} more left out; the JSON report has all." if hidden > 0 else ""


def _facts(facts: Iterable[Fact]) -> str:
    return "\n".join(f"- **{f.label}:** {_code(f.text) if f.code else _text(f.text)}" for f in facts)


def _title(told: FindingText) -> str:
    return (_code(told.name) if told.layer else _text(told.name)) + _text(told.place)


def _document(result: Result, most: int) -> str:
    verdict, order = headline.verdict(result), headline.ranked(result)
    title = _text(verdict.text) + (_title(verdict.named) if verdict.named else "")
    parts = [f"## {verdict.word}: {title}", _text(verdict.remark)]
    if order:
        lead = wording.account(result, order[0])
        parts += [_facts(overview.answer(result, lead)), _ranking(result, min(most, 5))]
        parts += [*_remedy(lead), *_evidence(result, lead, most)]
    else:
        essential = overview.unchecked(result)[: min(most, sum(item.essential for item in result.unchecked))]
        parts.append(_facts([*(Fact("Unchecked", text) for text in essential), *overview.outcome(result)]))
    if result.checked:
        parts.append(_entries(catalogue.table(result), most))
    if len(order) > 1:
        parts += ["### All findings", _summary(result, most)]
    detailed = order[: min(most, _DETAILED)]
    for told in (wording.account(result, position) for position in detailed[1:]):
        parts += [f"### Finding {told.number}: {_title(told)}", _facts(told.facts), *_remedy(told)]
        parts += _evidence(result, told, most)
    if rest := len(order) - len(detailed):
        parts.append(f"Details of {count(rest, 'more finding')} are in the JSON report.")
    parts += _curves(result.curves) if result.curves else []
    lists = {
        "Tokens": tokens.rows(result),
        "Not checked": overview.unchecked(result),
        "Notes": overview.notes(result),
    }
    for title, items in lists.items():
        if items:
            listing = "\n".join(f"- {_text(item)}" for item in items[:most])
            parts += [f"### {title}", listing + _more(len(items) - most)]
    parts += ["### This run", _facts(overview.circumstances(result))]
    parts += _environment(result, most)
    if result.header.command_line:
        parts += ["### Command", _fenced("sh", [result.header.command_line])]
    if command := overview.ticket_command(result):
        parts += ["Next:", _fenced("sh", [command])]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entries(table: catalogue.Table, most: int) -> str:
    others = [[_text(cell) for cell in row] for row in table.rows[: len(table.rows) - table.right]]
    listing = _table([_text(word) for word in table.heading], others[: 3 * most], len(others) - 3 * most)
    return f"{listing}\n\nEntries that are right in every dtype: {table.right}.".strip()


def _summary(result: Result, most: int) -> str:
    rows = []
    for position in headline.ranked(result)[:most]:
        told = wording.account(result, position)
        error = wording.relative(told.finding.difference) if told.finding.difference else "-"
        cost = _text(wording.cost(told.finding))
        rows.append([str(told.number), _title(told), _text(told.cause), error, cost])
    return _table(["No.", "Layer", "Cause", "Relative error", "Effect"], rows, len(result.findings) - most)


def _ranking(result: Result, most: int) -> str:
    rows = [
        [_code(wording.layer_name(each.layer)), number(each.effect), number(each.own)]
        for each in result.ranking[:most]
    ]
    heading = ["Costliest layers", "Output error from it alone", "Error that it adds"]
    return _table(heading, rows, len(result.ranking) - most)


def _remedy(told: FindingText) -> list[str]:
    lines = _fenced("python", told.remedy.lines) if told.remedy.lines else ""
    return [f"**Fix:** {_text(told.remedy.text)}", lines, _text(told.remedy.advice)]


def _evidence(result: Result, told: FindingText, most: int) -> list[str]:
    tried = [
        [_code(e.switch), _text(sides.name(result, e.side)), number(e.error), _text(advice.outcome(e))]
        for e in advice.experiments(result, told.finding)
    ]
    heading, near = ["Nearby layer", "Added error", "Total error", "Limit", "Total max ULP", "Status"], []
    partners = wording.partners(result)
    for row in overview.neighbours(result, told, min(2, most - 1)):
        cells = [_code(wording.layer_name(row.layer, row.call))]
        cells += [*map(number, (row.own, row.built_up, row.limit)), whole(row.ulp.max) if row.ulp else "-"]
        cells.append("**diverged**" if row.status == "diverged" else _text(row.status))
        if partners:
            pair = partners.get(row.layer)
            cells += (
                [_code(t or "") for t in (pair.other, pair.source, pair.other_source)] if pair else [""] * 3
            )
        near.append(cells)
    if partners:
        heading += ["Paired with", "Source", "Its source"]
    return [
        _table(["Switch tried", "Side", "Error with it", "Outcome"], tried[:most], len(tried) - most),
        _table(heading, near),
    ]


def _curves(curves: Curves) -> list[str]:
    facts = []
    for name, values, control in overview.series(curves):
        beside = f"; simulated rounding: {overview.growth(control)}" if control else ""
        facts.append(Fact(name.capitalize(), overview.growth(values) + beside))
    return [f"### Over {count(len(curves.steps), 'step')}", _facts(facts)] if facts else []


def _environment(result: Result, most: int) -> list[str]:
    rows = [
        [f"**{_text(s.name)}** (differs)" if s.differs else _text(s.name), *map(_text, s.values)]
        for s in sides.table(result)
    ]
    heading = ["", *map(_code, sides.titles(result))]
    return ["### Environment", _table(heading, rows[:most], len(rows) - most)] if rows else []
