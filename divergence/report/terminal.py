"""The terminal answer."""

from rich.console import Console

from divergence.trace.result import Result
from divergence.trace.schema import SideInfo


def plain(result: Result, all_layers: bool = False) -> str:
    lines = [f"{f.layer} {f.phase} {f.cause}: {f.detail}" for f in result.findings]
    return "\n".join([result.verdict, *lines, *result.notes])


def show(console: Console, result: Result, all_layers: bool = False) -> None:
    console.print(plain(result, all_layers), markup=False)


def show_devices(console: Console, devices: list[SideInfo]) -> None:
    console.print(str(devices), markup=False)
