"""The terminal answer: one screen by default, everything with --all."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from divergence.report import advice, catalogue, overview, privacy, screen, sides, tokens, wording
from divergence.report.screen import BODY, COLUMNS, Block, Line, paragraph, prose
from divergence.report.text import count, cut, elide, listed, number, pad, printable, whole, wrap
from divergence.trace.result import Result, Row
from divergence.trace.schema import SideInfo

_TONES = {"good": "bold green", "warning": "bold yellow", "bad": "bold red", "neutral": "bold cyan"}
_STATUS_STYLES = {"diverged": "bold red", "unchecked": "yellow"}
# Who gets the screen's rows, first come first served. A name that comes again gets one more row.
_CLAIMS = (
    # The answer
    "essential gap", "remark", "Cause", "Settings", "Settings", "Fix", "Tokens", "Tokens", "Error", "Runs",
    "Estimate", "Source", "Between", "Between", "ULP", "Wrong",
    "Spread", "Side", "Sides", "Outputs", "Ranking",
    # The evidence
    "Cause", "next finding", "further essential gap", "No cure", "Fix", "curves", "Op", "essential gap",
    "Settings", "Script",
    "gap", "Pairing", "Ranking", "Where", "Bits", "Batch", "Error", "Cost", "nearby", "note",
    # The circumstances
    "curves", "remark", "Sides", "Differs", "Fix", "further finding", "Layers", "Op", "Closest", "Cause",
    "gap", "note", "further gap", "further note", "Differs", "advice", "advice", "blank", "Model",
)  # fmt: skip
_OUTCOME = ("Runs", "Spread", "No cure", "Tokens", "Outputs", "Ranking", "Bits")  # above the curves
_LISTED = 6  # the most findings, notes, unchecked items or lines of code that compete for the screen
_BARS, _ASCII_BARS = "_▁▂▃▄▅▆▇█", "_.,:-=+*#"
_SPARK = 20
_ENTRIES = 8  # rows of a check's table that fit the screen


def plain(result: Result, all_layers: bool = False) -> str:
    return "\n".join(map(str, _lines(result, all_layers, "utf-8")))


def show(console: Console, result: Result, all_layers: bool = False) -> None:
    _print(console, _lines(result, all_layers, console.encoding))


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


def _lines(private: Result, everything: bool, encoding: str) -> list[Line]:
    result = privacy.readable(private, encoding)
    verdict, closing = overview.verdict(result), _closing(private, encoding)
    if everything:
        return [*_everything(result, verdict, encoding), *closing]
    opening = _headline(verdict)
    if result.checked:
        return [*opening, *_of_a_check(result), *closing]
    blocks = _blocks(result, verdict, encoding)
    screen.fit(blocks, _CLAIMS, screen.ROWS - 1 - screen.height([*opening, *closing]))  # one is for Hidden
    body = [line for block in blocks for line in block.lines]
    return [*opening, *body, *_hidden(result, blocks), *closing]


def _headline(verdict: overview.Verdict) -> list[Line]:
    """The layer keeps its whole name if two rows can hold it."""
    label = verdict.word if verdict.word.startswith("TF32") else verdict.word.upper()
    first = Line(f"{label} ", "", "bold", _TONES[verdict.tone])
    room, lead = COLUMNS - cell_len(first.head), verdict.lead
    if lead is None or cell_len(verdict.headline) <= room:
        head, *rest = wrap(verdict.headline, room)
        return [first._replace(text=head), *(paragraph("", " ".join(rest), 1) if rest else [])]
    name = verdict.text + elide(lead.name, max(room - cell_len(verdict.text), 12))
    return [first._replace(text=name), Line("", elide(lead.place.lstrip(", "), BODY), "bold")]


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
        hidden = (
            f"{len(others) - _ENTRIES} more are not plainly right, and " if len(others) > _ENTRIES else ""
        )
        lines.append(Line("", f"{hidden}{table.right} others are right in every dtype (--all)"))
    if result.findings:
        lead = wording.account(result, overview.ranked(result)[0])
        cause = next(text for label, text, _ in lead.facts if label == "Cause")
        lines += [
            *paragraph(f"#{lead.number}", f"{lead.title}: {cause}"),
            *paragraph("Fix", lead.remedy.text, 2),
        ]
        lines += _code(lead.remedy.lines[:4])
    elif nearest := catalogue.nearest(result):
        lines += paragraph("Closest", nearest)
    return lines


def _code(lines: tuple[str, ...]) -> list[Line]:
    return [Line("", f"  {line}", "cyan") for line in lines]


def _blank() -> Block:
    return Block("blank", [[Line("", "")]])


def _items(label: str, texts: list[str], first: str, further: str) -> list[Block]:
    return [prose(further, "", text) if n else prose(first, label, text) for n, text in enumerate(texts)]


def _blocks(result: Result, verdict: overview.Verdict, encoding: str) -> list[Block]:
    """All that the screen might hold, from top to bottom."""
    blocks = [prose("remark", "", verdict.remark)] if verdict.remark else []
    if lead := verdict.lead:
        told = [prose(label, label, text) for label, text, _ in lead.facts]
        code = _code(lead.remedy.lines)
        if len(code) > _LISTED:
            code = [Line("", f"  ({len(code)} lines to paste: see --all, or any other report)", "cyan")]
        remedy = [prose("Fix", "Fix", lead.remedy.text, code)]
        remedy += [prose("advice", "", lead.remedy.advice)] if lead.remedy.advice else []
        # With TF32 alone, the lines that turn it off are the answer.
        first, second = (remedy, told) if wording.is_tf32(lead.finding) else (told, remedy)
        others = (wording.account(result, position) for position in overview.ranked(result)[1:_LISTED])
        briefs = [f"#{other.number} {wording.brief(result, other)}" for other in others]
        blocks += [*first, _blank(), *second, _blank()]
        blocks += _items("Also", briefs, "next finding", "further finding")
    facts = [prose(label, label, text) for label, text, _ in overview.facts(result)]
    blocks += [fact for fact in facts if fact.name in _OUTCOME]
    if result.curves:
        blocks.append(Block("curves", [_curves(result, encoding, control) for control in (False, True)]))
    if lead:
        blocks.append(Block("nearby", [_nearby(overview.neighbours(result, lead, n)) for n in (1, 2)]))
    blocks += [fact for fact in facts if fact.name not in _OUTCOME]
    essential = sum(item.essential for item in result.unchecked)
    for n, text in enumerate(overview.unchecked(result, 44)[:_LISTED]):
        name = "further " * (n > 0) + "essential " * (n < essential) + "gap"
        blocks.append(prose(name, "" if n else "Unchecked", text))
    return blocks + _items("Note", overview.notes(result)[:_LISTED], "note", "further note")


def _hidden(result: Result, blocks: list[Block]) -> list[Line]:
    def shown(kind: str) -> int:
        return sum(block.name.endswith(kind) for block in blocks if block.lines)

    counted_apart = ("finding", "gap", "note", "nearby", "blank")
    missing = {
        "finding": len(result.findings) - 1 - shown("finding"),
        "unchecked item": len(result.unchecked) - shown("gap"),
        "note": len(overview.notes(result)) - shown("note"),
        "layer row": len(result.rows) - sum(len(block.lines) for block in blocks if block.name == "nearby"),
        "detail": sum(any(b.forms) and not b.lines for b in blocks if not b.name.endswith(counted_apart)),
    }
    words = ", ".join(count(n, noun) for noun, n in missing.items() if n > 0)
    if cell_len(words) > BODY - 8:
        words = words.replace(" item", "").replace("uncheckeds", "unchecked").replace(" layer", "")
    return [Line("Hidden", f"{cut(words, BODY - 8)} (--all)", "dim")] if words else []


def _nearby(rows: list[Row]) -> list[Line]:
    """Each row names its own figures, which saves the row that a heading would take."""
    names = [elide(wording.layer_name(row.layer, row.call), 26) for row in rows]
    cells, lines = max(map(cell_len, names), default=0), []
    for n, (row, name) in enumerate(zip(rows, names)):
        mark = ">" if row.status == "diverged" else " "
        figures = f"own {number(row.own):<7} built up {number(row.built_up):<7}"
        text = cut(f"{mark} {pad(name, cells)} {figures} {row.status}", BODY)
        lines.append(Line("" if n else "Nearby", text, _STATUS_STYLES.get(row.status, "")))
    return lines


def _spark(values: list[float | None], low: float, high: float, bars: str) -> str:
    """A logarithmic sparkline. Each bar is the largest of its steps; `_` is zero and `!` is inf or NaN."""

    def bar(value: float) -> str:
        if value <= 0 or math.isinf(value):
            return "!" if value > 0 else bars[0] if value == 0 else " "
        return bars[1 + round((len(bars) - 2) * (math.log10(value) - low) / (high - low))]

    size = max(1, -(-len(values) // _SPARK))
    return "".join(
        bar(max(map(overview.severity, values[n : n + size]))) for n in range(0, len(values), size)
    )


def _curves(result: Result, encoding: str, control: bool = True) -> list[Line]:
    lines: list[Line] = []
    bars = _BARS if printable(_BARS, encoding) == _BARS else _ASCII_BARS
    for one in overview.series(result.curves) if result.curves else ():
        logs = [math.log10(v) for v in [*one.values, *one.control] if v and 0 < v < math.inf] or [0.0]
        low, high = min(logs), max(*logs, min(logs) + 1)
        for name, values in ((one.name, one.values), ("control", one.control if control else [])):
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


def _closing(result: Result, encoding: str) -> list[Line]:
    """The file and the next command. These keep their folders, or they would not run."""
    file = _quote(result.path) if result.path else ""
    command = overview.next_command(result, _quote) or ""
    lines = [Line("File", file)] if file and (result.verdict == "recorded" or file not in command) else []
    lines += [Line("Next", command, "cyan")] if command else []
    if result.verdict == "recorded" and command and not result.next_command:
        again = "on the other machine"
        if result.header.command == "run":
            again = "once `divergence run` has written OTHER.h5 on the other side"
        lines.append(Line("", again))
    return [line._replace(text=elide(printable(line.text, encoding), 2 * COLUMNS + BODY)) for line in lines]


def _everything(result: Result, verdict: overview.Verdict, encoding: str) -> list[Line]:
    blank, lines = Line("", ""), _headline(verdict)
    lines += paragraph("", verdict.remark) if verdict.remark else []
    for position in overview.ranked(result):
        told = wording.account(result, position)
        lines += [blank, *(line._replace(style="bold") for line in paragraph(f"#{told.number}", told.title))]
        for label, text, _ in told.facts:
            every = ", ".join(map(wording.layer_name, told.finding.layers))
            lines += paragraph(label, every if label == "Layers" else text)
        for n, tried in enumerate(advice.experiments(result, told.finding)):
            left = "" if tried.error is None else f", {number(tried.error)} is left"
            lines += paragraph("" if n else "Tried", f"{tried.switch}: {advice.outcome(tried)}{left}")
        lines += [*paragraph("Fix", told.remedy.text), *_code(told.remedy.lines)]
        lines += paragraph("", told.remedy.advice) if told.remedy.advice else []
    if result.checked:
        table = catalogue.table(result)
        lines += [blank, *_entries(table, table.rows)]
    lines += [blank, *_table(result.rows), blank] if result.rows else [blank]
    lists = {
        "Outputs": [f"{output.name}: {overview.effect(output)}" for output in result.outputs],
        "Tokens": tokens.rows(result),
        "Ranking": overview.ranking(result),
        "Pairing": overview.pairing(result),
        "Differs": [f"{s.name}: {' vs '.join(s.values)}" for s in sides.table(result) if s.differs],
        "Unchecked": overview.unchecked(result),
        "Note": overview.notes(result),
    }
    for label, text, _ in overview.facts(result):
        lines += [] if label in lists else paragraph(label, text)
    for label, texts in lists.items():
        lines += [line for n, text in enumerate(texts) for line in paragraph("" if n else label, text)]
    return lines + _curves(result, encoding)


def _table(rows: list[Row]) -> list[Line]:
    """The name comes last, so that it is never cut and each row can be found with grep."""
    lines, phase = [], None
    for row in rows:
        if row.phase != phase:
            phase, heading = row.phase, f"{'own':>8} {'limit':>8} {'built up':>8} its max ULP  layer"
            lines.append(Line(phase.capitalize(), heading, "bold"))
        errors = " ".join(f"{number(error):>8}" for error in (row.own, row.limit, row.built_up))
        ulp = whole(row.ulp.max) if row.ulp else "-"
        text = f"{errors} {ulp:>11}  {wording.layer_name(row.layer, row.call)}"
        style = _STATUS_STYLES.get(row.status, "")
        label = row.status.upper() if row.status == "diverged" else row.status
        lines.append(Line(label, f"{text} ({row.type})" if row.type else text, style, style))
    return lines
