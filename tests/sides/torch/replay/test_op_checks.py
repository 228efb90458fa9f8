"""What the test of one op says about the kind of its error."""

import pytest
import torch

from divergence.sides.torch.replay.op_checks import OpCheck, run
from divergence.trace.schema import Op
from tests.support.faults import changing, planted


def noisy(size):
    return lambda y: y + size * y.std() * torch.randn_like(y)


@pytest.mark.parametrize(
    ("spoil", "is_inexact"), [(noisy(3e-3), True), (noisy(5e-2), False), (lambda y: y * 1.003, False)]
)
def test_only_a_slight_error_that_changes_with_the_operands_is_an_inexact_algorithm(spoil, is_inexact):
    torch.manual_seed(0)
    op = torch.ops.aten.convolution.default
    given = (torch.randn(2, 4, 9, 9), torch.randn(4, 4, 3, 3), None, [1], [0], [1], False, [0], 1), {}
    with planted("convolution", changing(spoil), active=lambda x: x.dtype == torch.float32):
        found = OpCheck(op, given, run(op, *given)).judge(Op("convolution", "forward"), thorough=False)
    assert found.error.rel > 1e-3 and found.inexact == is_inexact
