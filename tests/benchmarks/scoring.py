"""Right answers on the project's own cases: divergence, and the usual rules applied to hooked tensors."""

import warnings

import torch
from torch._dynamo.utils import same

import divergence
from divergence.spec import SideSpec
from tests.benchmarks import peers
from tests.support import zoo
from tests.support.cases import CASES

HEALTHY_PAIRS = ("cpu,cpu+onednn=off+sdpa=math", "cpu,cpu+dtype=bfloat16")
# The hand-written hooks cannot run these: they keep state between passes, draw, or have no gradient.
SKIPPED = ("stateful", "noisy", "only_labels", "spectral", "sparse_gradients", "cancelling")


def _assert_close(a, b, _):
    try:
        torch.testing.assert_close(b, a.to(b.dtype), equal_nan=True)
    except AssertionError:
        return False
    return True


RULES = {
    "`assert_close`": _assert_close,
    "`allclose(1e-5, 1e-5)`": lambda a, b, _: (
        a.shape == b.shape and torch.allclose(b.to(a.dtype), a, 1e-5, 1e-5, equal_nan=True)
    ),
    "`torch._dynamo.utils.same`, float64 reference": lambda a, b, exact: (
        a.shape == b.shape and same(a, b.to(a.dtype), exact, equal_nan=True, log_error=lambda *_, **__: None)
    ),
}


def _hooked(build, text):
    model, batch = build()
    dtype = SideSpec.parse(text).get("dtype") or "float32"
    return peers.hooked(model.eval().to(getattr(torch, dtype)), batch, text)


def first_blamed(build, devices):
    """Each rule's first failing layer and pass, or None."""
    a, b, exact = (_hooked(build, text) for text in (*devices.split(","), "cpu+dtype=float64"))
    blamed = {
        name: next((key[:2] for key in a if not agrees(a[key], b[key], exact[key])), None)
        for name, agrees in RULES.items()
    }
    findings = divergence.compare(*build(), devices=devices).findings
    return {"divergence": (findings[0].layer, findings[0].phase) if findings else None, **blamed}


def table():
    warnings.simplefilter("ignore")
    builds = [build for name, build in zoo.MODELS.items() if name not in SKIPPED]
    columns = [[(first_blamed(build, pair), None) for build in builds] for pair in HEALTHY_PAIRS] + [[]]
    for case in CASES.values():
        with case.fault():
            columns[-1].append((first_blamed(case.build, case.devices), case.answer[0][:2]))
    print("| Rule | Quiet on other kernels | Quiet on bfloat16 | Right layer and pass |\n|---|---|---|---|")
    for rule in ["divergence", *RULES]:
        scores = [
            f"{sum(found[rule] == right for found, right in column)} of {len(column)}" for column in columns
        ]
        print(f"| {rule} | {' | '.join(scores)} |")


if __name__ == "__main__":
    table()
