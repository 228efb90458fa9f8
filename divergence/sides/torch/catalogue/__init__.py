"""What networks are made of, for `divergence check`. Each entry is one op or layer, with several operands."""

from __future__ import annotations

import torch

from divergence.sides import generators
from divergence.sides.torch.catalogue import elementwise, indexing, layers, products, reductions, training
from divergence.sides.torch.catalogue.entry import CatalogueEntry

_FAMILIES = (products, layers, elementwise, reductions, indexing, training)


def entries() -> list[CatalogueEntry]:
    with generators.seeded(0, torch):
        return [entry for family in _FAMILIES for entry in family.entries()]
