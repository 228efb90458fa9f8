"""The terminal answer: one screen by default, everything with --all."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from divergence.report import advice, catalogue, headline, overview, privacy, screen, sides, tokens, wording
from divergence.report.screen import BODY, COLUMNS, Block, Line, paragraph
from divergence.report.text import (
    count,
    cut,
    elide,
    listed,
    number,
    pad,
    printable,
    severity,
    tail,
    unlabelled,
    whole,
    wrap,
)
from divergence.trace.result import Result
from divergence.trace.schema import SideInfo

_TONES = {"good": "bold green", "warning": "bold yellow", "bad": "bold red", "neutral": "bold cyan"}
_STATUS_STYLES = {"diverged": "bold red", "unchecked": "yellow"}
# These must be on every screen, so they may be cut short. All else shows whole or not at all.
_ALWAYS = ("essential gap", "remark", "Cause", "Fix", "Settings", "Tokens", "Error", "Source", "At fault")
# Who gets the screen's rows, first come first served. A name that comes again gets its next longer form.
_CLAIMS = (
    # The answer
    *_ALWAYS, "ULP", "Runs", "Estimate", "Spread", "Side", "Sides", "Outputs", "ranking",
    *_ALWAYS, "Between", "Paired", *_ALWAYS, "advice", *_ALWAYS,
    # The evidence
    "next finding", "further essential gap", "No cure", "curves", "gap", "Steps", "Script", "Pattern",
    "Batch", "Effect", "note", "Op",
    # The circumstances
    "curves", "ranking", "Differs", "further finding", "Layers", "Bits", "further gap", "further note",
    "Pairing", "blank",
)  # fmt: skip
_LISTED = 6  # the most findings, notes, unchecked items or lines of code that compete for the screen
_BARS, _ASCII_BARS = "_▁▂▃▄▅▆▇█", "_.,:-=+*#"
_SPARK = 20
_NAMES = 44  # cells for what went unchecked
_ENTRIES = 6  # rows of a check's table that fit the screen


def plain(result: Result, all_layers: bool = False) -> str:
    return "\n".join(map(str, _lines(result, all_layers, "utf-8")))


def show(console: Console, result: Result, all_layers: bool = False, reports: Sequence[str] = ()) -> None:
    """`reports` are the files that were just written."""
    _print(console, _lines(result, all_layers, console.encoding, reports))


def show_devices(console: Console, devices: list[SideInfo]) -> None:
    lines: list[Line] = []
    for device in devices:
        environment = dict(device.environment)
        hardware = printable(environment.pop("hardware", ""), console.encoding)
        lines += [Line("", "")] if lines else []
        lines.append(Line(printable(device.spec, console.encoding), hardware, "bold", _TONES["neutral"]))
        named = {name: value for name, value in device.settings.items() if "." not in name}
        raw = {k: v for k, v in device.settings.items() if "." in k and sides.bears_on(device, k)}
        for label, values in (("  Versions", environment), ("  Settings", named), ("  Flags", raw)):
            # No-break spaces hold a name and its value on one row.
            words = [printable(f"{k}={v}", console.encoding).replace(" ", "\xa0") for k, v in values.items()]
            for n, part in enumerate(wrap("  ".join(words), BODY - 2) if words else ()):
                lines.append(Line(pad("" if n else label, 11), part.replace("\xa0", " ")))
    _print(console, lines)


def _print(console: Console, lines: list[Line]) -> None:
    text = Text("\n").join(
        Text.assemble((str(line)[: len(line.head)], line.label_style), (line.text.rstrip(), line.style))
        for line in lines
    )
    console.print(text, soft_wrap=True)


def _lines(private: Result, everything: bool, encoding: str, reports: Sequence[str] = ()) -> list[Line]:
    result = privacy.readable(private, encoding)
    verdict, closing = headline.verdict(result), _closing(private, encoding, reports)
    if everything:
        return [*_everything(result, verdict, encoding), *closing]
    opening = _headline(verdict)
    if result.checked:
        return [*opening, *_of_a_check(result), *closing]
    blocks = _blocks(result, verdict, encoding)
    screen.fit(blocks, _CLAIMS, screen.ROWS - 1 - screen.height([*opening, *closing]))  # one is for More
    body = [line for block in blocks for line in block.lines]
    return [*opening, *body, *_hidden(result, blocks), *closing]


def _headline(verdict: headline.Verdict) -> list[Line]:
    """The layer keeps its whole name if two rows can hold it."""
    label = verdict.word if verdict.word.startswith("TF32") else verdict.word.upper()
    first = Line(f"{label} ", "", "bold", _TONES[verdict.tone])
    room, lead = COLUMNS - cell_len(first.head), verdict.named
    if lead is None or cell_len(verdict.headline) <= room:
        head, *rest = wrap(verdict.headline, room)
        others = paragraph("", " ".join(rest), 2) if rest else []
        return [first._replace(text=head), *(line._replace(style="bold") for line in others)]
    name = verdict.text + tail(lead.name, max(room - cell_len(verdict.text), 12))
    place = [Line("", elide(lead.place.lstrip(", "), BODY), "bold")] if lead.place else []
    return [first._replace(text=name), *place]


def _entries(table: catalogue.Table, rows: list[list[str]]) -> list[Line]:
    """The last column, of the switches, does not fit beside the others."""
    heading = table.heading[:-1]
    widths = [max(map(cell_len, column)) + 2 for column in zip(heading, *rows)]
    texts = [cut("".join(map(pad, row, widths)).rstrip(), BODY) for row in (heading, *rows)]
    lines = [Line("", texts[0], "bold"), *(Line("", text) for text in texts[1:])]
    for cure in dict.fromkeys(row[-1] for row in table.rows if row[-1]):
        names = listed([row[0] for row in table.rows if row[-1] == cure], 3)
        lines += paragraph("Varies", f"{cure} makes these repeat: {names}", 2)
    return lines


def _of_a_check(result: Result) -> list[Line]:
    """The entries that are not plainly right, and the finding that matters most."""
    table = catalogue.table(result)
    others, lines = table.rows[: len(table.rows) - table.right], list[Line]()
    if others:
        lines += _entries(table, others[:_ENTRIES])
        rest = f"Right in every dtype: {table.right} more"
        if len(others) > _ENTRIES:
            rest += f". Not plainly right: {len(others) - _ENTRIES} more"
        lines.append(Line("", f"{rest} (--all)"))
    if result.findings:
        lead = wording.account(result, headline.ranked(result)[0])
        cause = next(text for label, text, _ in lead.facts if label == "Cause")
        lines += [
            *paragraph(f"#{lead.number}", f"{lead.title}: {cause}"),
            *(Line(label, cut(text, BODY)) for label, text, _ in lead.facts if label in ("Error", "ULP")),
            *paragraph("Fix", lead.remedy.text, 2),
        ]
        lines += _code(lead.remedy.lines[:4])
    elif nearest := catalogue.nearest(result):
        lines += paragraph("Margin", nearest)
    return lines


def _code(lines: tuple[str, ...]) -> list[Line]:
    return [Line("", f"  {line}", "cyan") for line in lines]


def _blank() -> Block:
    return Block("blank", [[Line("", "")]])


def _prose(name: str, label: str, text: str, then: Sequence[Line] = ()) -> Block:
    return screen.prose(name, label, text, then, may_be_cut=name in _ALWAYS)


def _items(label: str, texts: list[str], first: str, further: str) -> list[Block]:
    return [_prose(further, "", text) if n else _prose(first, label, text) for n, text in enumerate(texts)]


def _blocks(result: Result, verdict: headline.Verdict, encoding: str) -> list[Block]:
    """All that the screen might hold, from top to bottom."""
    blocks, lead = [_prose("remark", "", verdict.remark)] if verdict.remark else [], verdict.lead
    essential, gaps = sum(item.essential for item in result.unchecked), _gaps(result)
    if lead is None:  # these are why there is no answer
        blocks += gaps[:essential]
    facts = overview.answer(result, lead) if lead else overview.outcome(result)
    blocks += [_prose(label, label, text) for label, text, _ in facts]
    if ranked := [Line("" if n else "Ranking", text) for n, text in enumerate(_ranking(result))]:
        blocks.append(Block("ranking", [ranked[:3], ranked[:5]]))
    if result.curves:
        blocks.append(Block("curves", [_curves(result, encoding, control) for control in (False, True)]))
    if lead:
        blocks += [_blank(), _prose("Fix", "Fix", lead.remedy.text, _lines_to_paste(lead))]
        blocks += [_prose("advice", "", lead.remedy.advice)] if lead.remedy.advice else []
        others = (wording.account(result, position) for position in headline.ranked(result)[1:_LISTED])
        briefs = [f"#{other.number} {wording.brief(result, other)}" for other in others]
        blocks += [_blank(), *_items("Also", briefs, "next finding", "further finding")]
    blocks += gaps if lead else gaps[essential:]
    blocks += _items("Note", overview.notes(result)[:_LISTED], "note", "further note")
    wanted = {"Side", "Sides", "Batch"}
    if result.exit_status:
        wanted |= {"Differs", "Pairing"}
    if result.curves:
        wanted.add("Bits")
    return blocks + [
        _prose(f.label, f.label, f.text) for f in overview.circumstances(result) if f.label in wanted
    ]


def _ranking(result: Result) -> list[str]:
    """A long name loses its start, never the figure."""
    shortened = [replace(each, layer=tail(each.layer, BODY - 38)) for each in result.ranking[:_LISTED]]
    return overview.ranking(replace(result, ranking=shortened))


def _gaps(result: Result) -> list[Block]:
    """A long list of names gives way to the reason."""
    items = [replace(item, what=_first_of(item.what)) for item in result.unchecked]
    essential, blocks = sum(item.essential for item in items), []
    for n, text in enumerate(overview.unchecked(replace(result, unchecked=items))[:_LISTED]):
        kind = "essential gap" if n < essential else "gap"
        label = "Unchecked" if n in (0, essential) else ""
        blocks.append(_prose(f"further {kind}" if n else kind, label, text))
    return blocks


def _first_of(names: str) -> str:
    if cell_len(names) <= _NAMES:
        return names
    first, _, others = names.partition(", ")
    return f"{tail(first, _NAMES - 11)} and others" if others else elide(names, _NAMES)


def _lines_to_paste(told: wording.FindingText) -> list[Line]:
    """Of a long fix, the lines that name the layers."""
    lines = told.remedy.lines
    if len(lines) <= _LISTED:
        return _code(lines)
    changed = [name for name, _ in told.finding.fix.modules] if told.finding.fix else []
    names = [ascii(unlabelled(name)) for name in (told.layer, *changed, *told.finding.layers)]
    naming = tuple(cut(line, BODY - 2) for line in lines if any(name in line for name in names))[:2]
    return _code((f"# This needs {len(lines) - len(naming)} more lines, which --all shows.", *naming))


def _hidden(result: Result, blocks: list[Block]) -> list[Line]:
    def shown(kind: str) -> int:
        return sum(block.name.endswith(kind) for block in blocks if block.lines)

    missing = {
        "finding": len(result.findings) - 1 - shown("finding"),
        "unchecked item": len(result.unchecked) - shown("gap"),
        "note": len(overview.notes(result)) - shown("note"),
    }
    words = ", ".join(count(n, f"other {noun}") for noun, n in missing.items() if n > 0)
    return [Line("More", f"{cut(words, BODY - 8)} (--all)", "dim")] if words else []


def _spark(values: list[float | None], low: float, high: float, bars: str) -> str:
    """A logarithmic sparkline. Each bar is the largest of its steps; `_` is zero and `!` is inf or NaN."""

    def bar(value: float) -> str:
        if value <= 0 or math.isinf(value):
            return "!" if value > 0 else bars[0] if value == 0 else " "
        return bars[1 + round((len(bars) - 2) * (math.log10(value) - low) / (high - low))]

    size = max(1, -(-len(values) // _SPARK))
    return "".join(bar(max(map(severity, values[n : n + size]))) for n in range(0, len(values), size))


def _curves(result: Result, encoding: str, control: bool = True) -> list[Line]:
    lines: list[Line] = []
    bars = _BARS if printable(_BARS, encoding) == _BARS else _ASCII_BARS
    for one in overview.series(result.curves) if result.curves else ():
        logs = [math.log10(v) for v in [*one.values, *one.control] if v and 0 < v < math.inf] or [0.0]
        low, high = min(logs), max(*logs, min(logs) + 1)
        for name, values in ((one.name, one.values), ("simulated", one.control if control else [])):
            if values:
                text = f"{name:<10} {_spark(values, low, high, bars)} {overview.growth(values)}"
                label = "" if lines else cut(count(len(one.values), "step"), screen.MARGIN - 1)
                lines.append(Line(label, cut(text, BODY)))
    return lines


def _quote(path: str) -> str:
    """A word that the shell takes for `path`, with no user name where it can do without."""
    here, home = Path.cwd(), Path(os.path.expanduser("~"))
    if Path(path).is_relative_to(here) and len(here.parts) > 2:
        relative = str(Path(path).relative_to(here))
        return _quote(f"./{relative}" if relative.startswith("-") else relative)
    in_home = Path(path).is_relative_to(home) and len(home.parts) > 1
    if sys.platform == "win32":
        return _quote_for_windows(f"~/{Path(path).relative_to(home)}" if in_home else path)
    if in_home:
        return f"~/{_quote(str(Path(path).relative_to(home)))}"
    if path.isprintable():
        return shlex.quote(path)
    spelled = (
        chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}"
        for b in path.encode(errors="replace")
    )
    return f"$'{''.join(spelled)}'"


def _quote_for_windows(word: str) -> str:
    """For both cmd and PowerShell. What either would act on inside double quotes is shown as `?`."""
    word = "".join(c if c.isprintable() and c not in '"$%!`\u201c\u201d\u201e' else "?" for c in word)
    return word if re.fullmatch(r"[\w.:/\\=+~-]+", word) else f'"{word}"'


def _closing(result: Result, encoding: str, reports: Sequence[str]) -> list[Line]:
    """The file and the next command. These keep their folders, or they would not run."""
    file = _quote(result.path) if result.path else ""
    command = (overview.ticket_command if reports else overview.next_command)(result, _quote) or ""
    lines = [Line("File", file)] if file and (result.verdict == "recorded" or file not in command) else []
    lines += [Line("Wrote", _quote(report)) for report in reports]
    lines += [Line("Next", command, "cyan")] if command else []
    if result.verdict == "recorded" and command and not result.next_command:
        again = "on the other machine"
        if result.header.command == "run":
            again = "once `divergence run` has written OTHER.h5 on the other side"
        lines.append(Line("", again))
    return [line._replace(text=elide(printable(line.text, encoding), 2 * COLUMNS + BODY)) for line in lines]


def _everything(result: Result, verdict: headline.Verdict, encoding: str) -> list[Line]:
    blank, lines = Line("", ""), _headline(verdict)
    lines += paragraph("", verdict.remark) if verdict.remark else []
    for position in headline.ranked(result):
        told = wording.account(result, position)
        lines += [blank, *(line._replace(style="bold") for line in paragraph(f"#{told.number}", told.title))]
        for label, text, _ in told.facts:
            every = ", ".join(map(wording.layer_name, told.finding.layers))
            lines += paragraph(label, every if label == "Layers" else text)
        for n, tried in enumerate(advice.experiments(result, told.finding)):
            left = "" if tried.error is None else f", with an error of {number(tried.error)}"
            lines += paragraph("" if n else "Tried", f"{tried.switch}: {advice.outcome(tried)}{left}")
        lines += [*paragraph("Fix", told.remedy.text), *_code(told.remedy.lines)]
        lines += paragraph("", told.remedy.advice) if told.remedy.advice else []
    if result.checked:
        table = catalogue.table(result)
        lines += [blank, *_entries(table, table.rows)]
    lines += [blank, *_table(result), blank] if result.rows else [blank]
    lists = {
        "Outputs": [f"{output.name}: {overview.effect(output)}" for output in result.outputs],
        "Tokens": tokens.rows(result),
        "Ranking": overview.ranking(result),
        "Differs": [f"{s.name}: {' vs '.join(s.values)}" for s in sides.table(result) if s.differs],
        "Unchecked": overview.unchecked(result),
        "Note": overview.notes(result),
    }
    for label, text, _ in [*overview.outcome(result), *overview.circumstances(result)]:
        lines += [] if label in lists else paragraph(label, text)
    for label, texts in lists.items():
        lines += [line for n, text in enumerate(texts) for line in paragraph("" if n else label, text)]
    return lines + _curves(result, encoding)


def _table(result: Result) -> list[Line]:
    """The name comes last, so that it is never cut and each row can be found with grep."""
    lines, phase, partners = [], None, wording.partners(result)
    for row in result.rows:
        if row.phase != phase:
            phase, heading = row.phase, f"{'added':>8} {'limit':>8} {'total':>8} its max ULP  layer"
            lines.append(
                Line(phase.capitalize(), heading + (" = its counterpart" if partners else ""), "bold")
            )
        errors = " ".join(f"{number(error):>8}" for error in (row.own, row.limit, row.built_up))
        ulp = whole(row.ulp.max) if row.ulp else "-"
        text = f"{errors} {ulp:>11}  {wording.layer_name(row.layer, row.call)}"
        text += f" ({row.type})" if row.type else ""
        if pair := partners.get(row.layer):
            text += f" = {pair.other}"
        style = _STATUS_STYLES.get(row.status, "")
        lines.append(Line(row.status.upper() if row.status == "diverged" else row.status, text, style, style))
    return lines
