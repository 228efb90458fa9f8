"""The JSON report. docs/reference/reports.md lists its keys."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

from divergence.fixes import Fix
from divergence.numerics.measure import Difference
from divergence.numerics.ulp import Ulp
from divergence.report import advice, headline, overview, privacy, sides, wording
from divergence.trace.result import ChangedSetting, Finding, Place, Repeats, Result, Row
from divergence.trace.schema import Experiment, Op, SideInfo

SCHEMA = 1
_Object = dict[str, Any]


def render(result: Result) -> str:
    result = privacy.public(result)
    header, verdict = result.header, headline.verdict(result)
    report = {
        "schema": SCHEMA,
        "verdict": result.verdict,
        "summary": f"{verdict.word}: {verdict.headline}",
        "exit_status": 0 if result.verdict == "recorded" else result.exit_status,
        "findings": [_finding(result, position) for position in range(len(result.findings))],
        "coverage": result.coverage,
        "calls": result.calls,
        "unchecked": [asdict(item) for item in result.unchecked],
        "notes": overview.notes(result),
        "estimated": result.estimated,
        "tolerance": result.tolerance,
        "outputs": [
            {"name": e.name, **_figures(e.difference), "changed": e.changed, "predictions": e.predictions}
            for e in result.outputs
        ],
        "first_bits": result.first_bits and _place(result.first_bits),
        "followed": result.followed and asdict(result.followed),
        "checked": [asdict(each) for each in result.checked],
        "changed_settings": [_setting(result, change) for change in result.changed_settings],
        "shown_step": result.shown_step,
        "curves": result.curves and asdict(result.curves),
        "repeats": result.repeats and _repeats(result.repeats),
        "generation": [{**asdict(each), "margin": each.margins[0]} for each in result.generation],
        "pairing": [asdict(each) for each in result.pairing],
        "ranking": [asdict(each) for each in result.ranking],
        "command": header.command,
        "command_line": header.command_line,
        "model": header.model,
        "batch": header.batch,
        "train": header.train,
        "backward": header.backward,
        "training": header.training,
        "sides": [_side(side) for side in header.sides],
        "file": result.path,
        "next_command": overview.next_command(result),
        "layers": [_row(row) for row in result.rows],
    }
    return json.dumps(_strict(report), indent=2, allow_nan=False)


def _side(side: SideInfo) -> _Object:
    fields = {name: value for name, value in asdict(side).items() if name not in ("launch", "configuration")}
    return {**fields, "emulated": sides.emulates(side)}


def _setting(result: Result, change: ChangedSetting) -> _Object:
    return {**asdict(change), "text": sides.changed_settings(result, [change])}


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _ulp(ulp: Ulp | None) -> _Object | None:
    if ulp is None:
        return None
    return {"median": ulp.median, "p99": ulp.p99, "max": ulp.max, "dtype": ulp.dtype}


def _figures(difference: Difference | None) -> _Object:
    """`nonfinite` and `mismatched` say why a relative error is null."""
    return {
        "rel_error": difference and difference.rel,
        "ulp": difference and _ulp(difference.ulp),
        "worst_error": difference and difference.worst,
        "row_error": difference and difference.row,
        "lean": difference and difference.lean,
        "nonfinite": difference and difference.nonfinite,
        "mismatched": bool(difference and difference.mismatched),
        "estimated": bool(difference and difference.estimated),
    }


def _finding(result: Result, position: int) -> _Object:
    told = wording.account(result, position)
    finding, remedy = told.finding, told.remedy
    return {
        "layer": finding.layer,
        "call": finding.call,
        "pass": finding.phase,
        "step": finding.step,
        "op": finding.op and finding.op.name,
        "cause": finding.cause,
        "side": finding.side,
        **_figures(finding.difference),
        "layers": finding.layers or [finding.layer],
        "rank": finding.rank,
        "ranks": finding.ranks or [finding.rank],
        "part": finding.part,
        "model": finding.model or None,
        "confirmed": finding.confirmed,
        "allowed": finding.allowed,
        "reason": finding.reason,
        "setting": finding.setting,
        "stage": finding.stage,
        "depends_on": finding.depends_on,
        "counterpart": finding.counterpart,
        "stretch": finding.stretch,
        "emulated": wording.is_tf32(finding) and wording.tf32_name(result, finding) != "TF32",
        "type": finding.type,
        "source": finding.source,
        "script_line": finding.script_line,
        "between_calls": wording.between_calls(finding) or None,
        "tensor": finding.tensor,
        "detail": finding.detail,
        "limit": finding.limit and {"rel_error": finding.limit.rel, "worst_error": finding.limit.worst},
        "against_float64": finding.against_float64,
        "float64_errors": finding.errors,
        "operands": _operands(finding.op) if finding.op else [],
        "pattern": _pattern(finding),
        "experiments": [_experiment(experiment) for experiment in advice.experiments(result, finding)],
        "remedy": {
            "text": remedy.text,
            "switch": remedy.switch,
            "python": remedy.lines,
            "advice": remedy.advice,
            "tried": finding.fix and _fix(finding.fix),
        },
        "cost": finding.cost and {**asdict(finding.cost), "share": wording.removed(finding)},
    }


def _fix(fix: Fix) -> _Object:
    return {
        "layers": [name for name, _ in fix.modules],
        "of": fix.of,
        "before": fix.before,
        "after": fix.after,
    }


def _operands(op: Op) -> list[_Object]:
    return [{"dtype": t.dtype, "shape": t.shape, "strides": t.strides} for t in op.operands]


def _pattern(finding: Finding) -> _Object | None:
    if (pattern := finding.pattern) is None:
        return None
    worst = [asdict(element) for element in pattern.worst[: wording.WORST_VALUES]]
    return {"text": pattern.text, "wrong": pattern.wrong, "total": pattern.total, "worst": worst}


def _experiment(tried: Experiment) -> _Object:
    return {
        "switch": tried.switch, "side": tried.side, "rel_error": tried.error, "fixed": tried.fixed,
        "note": tried.note,
    }  # fmt: skip


def _place(place: Place) -> _Object:
    return {"step": place.step, "pass": place.phase, "layer": place.layer}


def _repeats(repeats: Repeats) -> _Object:
    return {
        **asdict(repeats),
        "spread": repeats.spread and _figures(repeats.spread),
        "tried": [_experiment(experiment) for experiment in repeats.tried],
    }


def _row(row: Row) -> _Object:
    return {
        "layer": row.layer, "call": row.call, "pass": row.phase, "type": row.type, "status": row.status,
        "built_up": row.built_up, "own": row.own, "limit": row.limit, "ulp": _ulp(row.ulp),
    }  # fmt: skip
