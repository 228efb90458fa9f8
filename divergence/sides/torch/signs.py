"""Eigenvectors, singular vectors and the columns of Q are just as right with the other sign, and the
eigenvalues of a general matrix in another order.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from divergence.sides.torch import tensors
from divergence.sides.torch.capture import draws
from divergence.sides.torch.ops import tensors_in

# For each such op, which result holds the vectors as columns, and which holds their partners as rows.
SIGNED_VECTORS = {
    "_linalg_eigh": (1, None),
    "linalg_eig": (1, None),
    "_linalg_svd": (0, 2),
    "linalg_qr": (0, 1),
}


IN_ANY_ORDER = ("linalg_eig", "_linalg_eigvals")


def order(result: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices that sort the eigenvalues along one fixed direction, and their parts along it."""
    values = next(tensors_in(result)).detach().cpu()
    keys, indices = (values.real + values.imag * math.pi / 4).sort()
    return indices, keys


def reorder(result: Any, indices: torch.Tensor) -> None:
    """Put the eigenvalues and their vectors in this order, in place."""
    for tensor in (tensor.detach() for tensor in tensors_in(result) if tensor.numel()):
        spread = indices if tensor.dim() == indices.dim() else indices[..., None, :].expand(tensor.shape)
        tensors.overwrite(tensor, tensor.cpu().gather(-1, spread))


def leanings(op: str, result: Any) -> torch.Tensor | None:
    """Each vector's part along one fixed direction, whose sign stands for the vector's."""
    columns = result[SIGNED_VECTORS[op][0]].detach()
    if columns.dim() < 2 or not columns.numel():
        return None
    direction = draws.normal("signs", (columns.shape[-2], 1)).to(columns.real)
    return (columns.real * direction).sum(-2)


def flip(op: str, result: Any, which: torch.Tensor) -> None:
    """Give these vectors and their partners the other sign, in place."""
    columns_at, rows_at = SIGNED_VECTORS[op]
    columns, factors = result[columns_at].detach(), torch.where(which, -1, 1)
    tensors.overwrite(columns, columns * factors[..., None, :])
    if rows_at is not None:
        rows = result[rows_at].detach()[..., : factors.shape[-1], :]
        tensors.overwrite(rows, rows * factors[..., : rows.shape[-2], None])
