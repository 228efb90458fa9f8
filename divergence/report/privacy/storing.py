"""Keeps a command's secrets and folders out of the file that it writes, while they are still known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from divergence.report.privacy.command_lines import file_name
from divergence.report.privacy.fields import TRAINING_FILES, mapped
from divergence.report.privacy.scrubber import Scrubber
from divergence.trace.result import Result
from divergence.trace.schema import Header, Key, Recording
from divergence.trace.summaries import StepSummary
from divergence.trace.writer import Writer

Value = TypeVar("Value")
_PROSE_FIELDS = ("detail", "reason", "note", "notes", "source", "other_source", "script_line", "agreed_until")
_FOR_THE_TERMINAL = ("path", "next_command")  # these must lead to the user's files


def for_storing(value: Value, scrubber: Scrubber) -> Value:
    """A copy of a result, or of a part of a file. What is data or a layer's name loses only secrets."""

    @cache
    def change(text: str, field: str) -> str:
        if field in _FOR_THE_TERMINAL:
            return text
        if field in TRAINING_FILES:
            return file_name(text)
        return scrubber.text(text) if field in _PROSE_FIELDS else scrubber.secrets(text)

    copy: Value = mapped(value, change)
    return copy


class ScrubbingWriter(Writer):
    """`words` are those of the command, as it was given."""

    def __init__(self, words: Sequence[str], path: Path, fresh: bool, light: bool) -> None:
        super().__init__(path, fresh, light)
        self._scrubber = Scrubber(words)

    def add(self, key: Key, recording: Recording, *args: Any, **kwargs: Any) -> None:
        """Its names stay as they are, since two sides are matched by them."""
        scrubbed = cache(self._scrubber.text)
        calls = [
            replace(
                call,
                source=call.source and scrubbed(call.source),
                diagnoses=call.diagnoses and for_storing(call.diagnoses, self._scrubber),
            )
            for call in recording.calls
        ]
        unchecked = [replace(item, reason=scrubbed(item.reason)) for item in recording.unchecked]
        notes = list(map(scrubbed, recording.notes))
        line = recording.script_line and scrubbed(recording.script_line)
        recording = replace(recording, calls=calls, unchecked=unchecked, notes=notes, script_line=line)
        super().add(key, recording, *args, **kwargs)

    def add_summary(self, step: StepSummary) -> None:
        for call in step.calls:
            call.script_line = call.script_line and self._scrubber.text(call.script_line)
        super().add_summary(step)

    def publish(self, header: Header, result: Result | None = None) -> Path:
        return super().publish(*for_storing((header, result), self._scrubber))
