"""An assertion for test suites."""

from __future__ import annotations

from typing import Any

from divergence import api
from divergence.report import terminal
from divergence.trace.result import Result


def assert_agree(model: Any, batch: Any = None, **options: Any) -> Result:
    """Fail, with the terminal report as the message, unless the sides agree. Takes `compare`'s options."""
    __tracebackhide__ = True
    result = api.compare(model, batch, **options)
    if result.exit_status:
        raise AssertionError(terminal.plain(result))
    return result
