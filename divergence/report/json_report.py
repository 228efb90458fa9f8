"""The JSON report."""

import json

from divergence.trace.result import Result


def render(result: Result) -> str:
    findings = [
        {
            "layer": f.layer,
            "call": f.call,
            "pass": f.phase,
            "step": f.step,
            "op": f.op and f.op.name,
            "cause": f.cause,
            "side": f.side,
        }
        for f in result.findings
    ]
    unchecked = [{"what": item.what, "reason": item.reason} for item in result.unchecked]
    report = {
        "schema": 1,
        "verdict": result.verdict,
        "findings": findings,
        "coverage": result.coverage,
        "unchecked": unchecked,
    }
    return json.dumps(report, indent=2, allow_nan=False)
