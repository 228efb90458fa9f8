"""`check` on a few entries of the catalogue."""

from divergence import commands
from divergence.sides import opening
from divergence.sides.torch import catalogue
from divergence.spec import SideSpec


def only(monkeypatch, *names):
    entries = {entry.name: entry for entry in catalogue.entries()}
    monkeypatch.setattr(opening, "catalogue", lambda: [entries[name] for name in names])


def checked(monkeypatch, side, *names):
    only(monkeypatch, *names)
    return commands.check_side(commands.Request(), SideSpec.parse(side))
