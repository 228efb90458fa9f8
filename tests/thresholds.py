"""`make test-thresholds`: loosens each threshold tenfold in turn, and requires a test to fail."""

import contextlib
import io
import sys
from typing import get_type_hints

import pytest

from divergence.numerics import thresholds
from divergence.numerics.limits import Limit

TESTS = [
    "tests/diagnosis/checks",
    "tests/sides/torch/replay/test_op_checks.py",
    "tests/workloads/builds/test_quantised.py::test_a_fault_does_not_hide_in_the_quantisation",
]


def run_tests():
    Limit.nominal.cache_clear()
    with contextlib.redirect_stdout(io.StringIO()):
        return pytest.main([*TESTS, "--exitfirst", "--tb=no", "-p", "no:cacheprovider"])


def main():
    if run_tests() != pytest.ExitCode.OK:
        sys.exit("The tests fail with the thresholds as they are.")
    kinds, unheld = get_type_hints(thresholds, include_extras=True), []
    for name in filter(str.isupper, vars(thresholds)):
        factor = {thresholds.Most: 10, thresholds.Least: 0.1}[kinds[name]]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(thresholds, name, getattr(thresholds, name) * factor)
            if run_tests() != pytest.ExitCode.TESTS_FAILED:
                unheld.append(name)
    print(f"{len(kinds) - len(unheld)} of {len(kinds)} thresholds fail a test when loosened tenfold.")
    sys.exit(f"No test holds {', '.join(unheld)}." if unheld else 0)


if __name__ == "__main__":
    main()
