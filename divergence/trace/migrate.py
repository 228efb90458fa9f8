"""Brings the JSON texts of earlier formats to the current one."""

from __future__ import annotations

from typing import Any

from divergence.reasons import MEANINGS


def migrated(name: str, value: Any, version: int) -> Any:
    """`name` is the text's dataset. Traces have only gained fields, which have defaults."""
    if name == "result" and version < 3:
        findings = [_with_a_reason(finding) for finding in value.get("findings", [])]
        first = findings[0] if findings else value.get("first_bits") or {}
        return {**value, "findings": findings, "shown_step": first.get("step", 0)}
    return value


def _with_a_reason(finding: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, a finding's reason was spread over its cause, its setting and some other fields."""
    cause, setting = finding["cause"], finding.get("setting")
    if setting is None:
        return {**finding, "reason": _reason_without_a_setting(finding)}
    if (setting, cause, finding["phase"]) == ("script", "code", "optimizer"):
        return {**finding, "reason": "script_step"}
    for reason, meaning in MEANINGS.items():
        if (meaning.cause, meaning.setting) == (cause, setting):
            return {**finding, "reason": reason}
    if setting.startswith("quantised:"):
        return {**finding, "reason": "quantised", "format": setting.removeprefix("quantised:")}
    if cause == "precision":
        return {**finding, "reason": "narrow_format", "format": setting}
    return {**finding, "reason": _reason_without_a_setting(finding)}


def _reason_without_a_setting(finding: dict[str, Any]) -> str:
    cause = finding["cause"]
    if finding.get("depends_on"):
        return finding["depends_on"]
    if finding.get("unsaved"):
        return "unsaved_weights"
    if finding.get("stage") == "the export":
        return "export"
    if (finding["phase"], cause) == ("optimizer", "code"):
        return "optimizer_options"
    if finding.get("counterpart") and cause == "weights":
        return "other_weights" if finding.get("side") is None else "wrong_scales"
    if finding.get("counterpart") and cause == "code":
        return "other_function"
    if (finding.get("cost") or {}).get("of") == "alone":
        return "other_checkpoint"
    return cause
