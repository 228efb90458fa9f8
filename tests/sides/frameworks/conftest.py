import sys

import pytest


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def found(verdict):
    """Runs a command; gives its verdict, and its findings as layer, pass and cause."""

    def run(*words):
        _, report = verdict(*words)
        return report["verdict"], [(f["layer"], f["pass"], f["cause"]) for f in report["findings"]]

    return run
