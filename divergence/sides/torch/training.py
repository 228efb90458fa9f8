"""The optimizer and loss of `--steps`."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.code import resolve
from divergence.sides.torch import trees
from divergence.sides.torch.capture import draws
from divergence.spec import Training

_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "bce": F.binary_cross_entropy,
    "bce_logits": F.binary_cross_entropy_with_logits,
    "cross_entropy": F.cross_entropy,
    "nll": F.nll_loss,
}


def make_optimizer(training: Training, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    name, *pairs = training.optimizer.split("+")
    kinds: dict[str, Any] = {
        key.lower(): kind
        for key, kind in vars(torch.optim).items()
        if isinstance(kind, type)
        and issubclass(kind, torch.optim.Optimizer)
        and key not in ("Optimizer", "LBFGS")
    }
    if name.lower() not in kinds:
        raise DivergenceError(f"There is no optimizer {name!r}. Use one of: {', '.join(sorted(kinds))}.")
    try:
        words = dict(pair.split("=") for pair in pairs)
        given = {
            key: word == "on" if word in ("on", "off") else ast.literal_eval(word)
            for key, word in words.items()
        }
        return kinds[name.lower()](parameters, **{"lr": training.lr, **given})
    except (ValueError, TypeError, SyntaxError, RuntimeError) as error:
        raise DivergenceError(
            f"--optimizer {training.optimizer} failed ({summary(error)}). "
            "Write it as sgd+momentum=0.9+fused=on."
        ) from None


def make_loss(training: Training) -> Callable[[Any, torch.Tensor | None], torch.Tensor]:
    """A function of the model's result and the targets."""
    name = training.loss
    if ":" in name:
        own = resolve(name)
        return own() if isinstance(own, type) else own
    if name not in ("auto", "model", *_LOSSES):
        raise DivergenceError(
            f"There is no loss {name!r}. Use auto, model, {', '.join(_LOSSES)} or file.py:name."
        )

    def loss(result: Any, targets: torch.Tensor | None) -> torch.Tensor:
        outputs = {path: t for path, t in trees.split(result)[1] if t.requires_grad}
        if not outputs:
            raise DivergenceError(
                "No output of the model has a gradient, so it cannot be trained. Drop --steps."
            )
        output = outputs.get("loss", outputs.get("logits", next(iter(outputs.values()))))
        if name == "model" or (name == "auto" and targets is None and output.dim() == 0):
            return output.mean()
        output = outputs.get("logits", output)
        output = output if output.dtype == torch.float64 else output.real.float()
        classes = name in ("cross_entropy", "nll")
        if targets is None:
            shape = output.shape
            made = (
                draws.integers("targets", shape[:-1], 0, shape[-1])
                if classes
                else draws.uniform("targets", shape)
            )
            targets = made.to(output.device)
        if (classes or name == "auto") and not targets.is_floating_point() and targets.shape != output.shape:
            if output.dim() > 2 and targets.shape == output.shape[:-1]:
                output = output.movedim(-1, 1)
            return _LOSSES["cross_entropy" if name == "auto" else name](output, targets.long())
        return _LOSSES["mse" if name == "auto" else name](
            output, targets.to(output.dtype).reshape(output.shape)
        )

    return loss
