"""A second torch device in pure Python, for the cross-device plumbing. It computes on the CPU: it is no GPU.

It is as strict as the real ones. As on MPS, it has no float64, and `linear` is a kernel of its own. As on
CUDA, its backward pass runs on another thread.

Importing this changes the whole process, and must come before its first backward pass, so only child
processes do. As a code reference, `tests.support.sim:cnn` is the zoo's model with the device registered.
"""

import threading

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support import zoo

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
aten = torch.ops.aten
DEVICE = torch.device("sim", 0)
MIXING = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
FAULTS = {}  # op -> change(result, args)
THREADS = {}  # op -> the last thread that ran it


def _linear_backward(x, gradient, weight, wanted):
    rows = gradient.reshape(-1, weight.shape[0])
    results = gradient @ weight, rows.T @ x.reshape(-1, weight.shape[1]), rows.sum(0)
    return tuple(result if needed else None for result, needed in zip(results, wanted))


KERNELS = {aten.linear_backward.default: _linear_backward}  # those that the CPU lacks


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128):
            raise TypeError("The sim device doesn't support float64. Please use float32 instead.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        torch._C._set_conj(tensor, held.is_conj())
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Sim({self.held})"

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Sim(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        strangers = [
            t
            for t in tree_leaves((args, kwargs))
            if type(t) in (torch.Tensor, torch.nn.Parameter) and t.dim()
        ]
        if strangers and func.overloadpacket not in MIXING:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")

        def unwrap(value):
            return (
                value.held
                if isinstance(value, Sim)
                else torch.device("cpu")
                if isinstance(value, torch.device)
                else value
            )

        THREADS[func] = threading.current_thread()
        result = KERNELS.get(func, func)(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if func in FAULTS:
            result = FAULTS[func](result, args)
        leaves = kwargs.get("device") == torch.device("cpu") or (
            func is aten.copy_.default and not isinstance(args[0], Sim)
        )
        if leaves:
            return result
        wrapped = tree_map(lambda value: Sim(value) if isinstance(value, torch.Tensor) else value, result)
        return return_and_correct_aliasing(func, args, kwargs, wrapped)


def _factory(op):
    return lambda *args, **kwargs: Sim(op(*args, **{**kwargs, "device": "cpu"}))


_library = torch.library.Library("aten", "IMPL")
for _name in (
    "empty.memory_format",
    "empty_strided.default",
    "arange.default",
    "arange.start",
    "arange.start_step",
):
    _packet, _overload = _name.split(".")
    _library.impl(
        _name.removesuffix(".default"), _factory(getattr(getattr(aten, _packet), _overload)), "PrivateUse1"
    )
_library.impl(
    "_copy_from", lambda source, target, _=False: (target.held.copy_(source), target)[1], "PrivateUse1"
)
# With a kernel of its own it is no longer made of addmm. `Sim.__torch_dispatch__` is what runs it.
_library.impl("linear", lambda *args: Sim.__torch_dispatch__(aten.linear.default, (), args), "PrivateUse1")


def faulty_cnn():
    FAULTS[aten.convolution.default] = lambda y, args: y * 1.0002 if args[1].shape[:2] == (24, 16) else y
    FAULTS[aten.softplus_backward.default] = lambda gradient, _: gradient * 1.01
    return zoo.cnn()


def __getattr__(name):
    if name in zoo.MODELS:
        return zoo.MODELS[name]
    raise AttributeError(name)
