"""What people do today: one plain pass, hand-written hooks, and TorchLens."""

import torch

from divergence.sides.torch import settings, trees
from divergence.sides.torch.capture import draws
from divergence.sides.torch.subject import onto
from divergence.spec import SideSpec


def _arguments(batch, side):
    batch = ((), batch) if isinstance(batch, dict) else (batch if isinstance(batch, tuple) else (batch,), {})
    return trees.map_batch(batch, lambda _, tensor: onto(tensor.clone(), side))


def plain(model, batch, text):
    """One unwatched pass, forward and backward."""
    side = SideSpec.parse(text)
    with settings.applied(side):
        args, kwargs = _arguments(batch, side)
        model.to(side.device).zero_grad()
        path, output = next((p, t) for p, t in trees.split(model(*args, **kwargs))[1] if t.requires_grad)
        output.backward(draws.upstream(path, output.shape, output.is_complex()).to(output))
        output.detach().flatten()[0].cpu()  # waits for the device


def hooked(model, batch, text):
    """Every layer's outputs and their gradients, then the parameter gradients, by (layer, pass, number)."""
    forward, backward = {}, {}

    def watch(name):
        def hook(_, __, result):
            for _, tensor in trees.split(result)[1]:
                number = len(forward)
                forward[name, "forward", number] = tensor.detach().cpu().clone()
                if tensor.requires_grad:
                    tensor.register_hook(
                        lambda g, n=number: backward.__setitem__((name, "backward", n), g.cpu().clone())
                    )

        return hook

    handles = [module.register_forward_hook(watch(name)) for name, module in model.named_modules()]
    plain(model, batch, text)
    for handle in handles:
        handle.remove()
    for name, parameter in reversed(list(model.named_parameters())):
        if parameter.grad is not None:
            backward[name.rpartition(".")[0], "backward", name] = parameter.grad.to_dense().cpu()
    return {**forward, **backward}


def hooks(model, batch, sides):
    a, b = (hooked(model, batch, side) for side in sides)
    return [key for key in a if not torch.allclose(a[key], b[key], 1e-5, 1e-5)]


def torchlens(model, batch, sides):
    import torchlens as lens

    traces, options = [], lens.options.CaptureOptions(save_grads=True, backward_ready=True)
    for text in sides:
        side = SideSpec.parse(text)
        with settings.applied(side):
            args, kwargs = _arguments(batch, side)
            traces.append(trace := lens.trace(model.to(side.device), list(args), kwargs, capture=options))
            output = trace[trace.output_layers[0]].out
            trace.log_backward((output * draws.upstream("", output.shape, False).to(output)).sum())
    pairs = [(x.out, y.out) for x, y in zip(*(trace.layer_list for trace in traces))]
    pairs += [(x.grad, y.grad) for x, y in zip(*(trace.layer_list for trace in traces))]
    tensors = [(x, y) for x, y in pairs if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)]
    return [
        x.shape for x, y in tensors if x.shape != y.shape or not torch.allclose(x.cpu(), y.cpu(), 1e-5, 1e-5)
    ]
