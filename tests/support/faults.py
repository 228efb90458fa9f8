"""Plants faults below autograd, where a driver's would be. They strike only while oneDNN is off."""

import warnings
from contextlib import contextmanager

import torch

FAULTY = "cpu+onednn=off"
PAIR = f"cpu,{FAULTY}"


def faulty():
    """For faults in a model's own code, which float64 shares."""
    return not torch.backends.mkldnn.enabled


class GradientTimes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def oneDNN_is_off(x):
    return not torch.backends.mkldnn.enabled and x.dtype == torch.float32


@contextmanager
def planted(op, spoil, when=lambda *args: True, key="CPU", active=oneDNN_is_off):
    """Replace the kernel of aten::`op` by `spoil(run, *args)` wherever `when(*args)` holds."""
    real = torch.library.get_kernel(f"aten::{op}", key)

    def kernel(keys, *args, **kwargs):
        def run(*given, **more):
            return real.call_boxed(keys, *given, **{**kwargs, **more})

        return spoil(run, *args) if active(args[0]) and when(*args) else run(*args)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(op, kernel, key, with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def changing(change, which=None):
    """A `spoil` that changes the op's result, or result number `which`."""

    def spoil(run, *args):
        result = run(*args)
        if which is None:
            return change(result)
        return tuple(change(r) if i == which and r is not None else r for i, r in enumerate(result))

    return spoil


def scaled(factor, which=None):
    return changing(lambda result: result * factor, which)


def weight_is(*shape, position=1):
    """A `when` that picks a layer by the leading sizes of its weight."""
    return lambda *args: tuple(args[position].shape[: len(shape)]) == shape


def truncated_to_tf32(run, x, weight, *rest):
    def short(tensor):
        return (tensor.view(torch.int32) & ~0x1FFF).view(torch.float32)

    return run(short(x), short(weight), *rest)
