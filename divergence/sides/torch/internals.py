"""Every private name of torch that we use or patch. A lint rule keeps them out of all other files."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import FunctionType, MethodType
from typing import IO, TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.patching import patched


def private(path: str) -> Any:
    """What a dotted path such as "torch._C._foo" names. The error says which name this torch lacks."""
    found: Any = torch
    for name in path.split(".")[1:]:
        try:
            found = getattr(found, name, None) or importlib.import_module(f"{found.__name__}.{name}")
        except (ImportError, AttributeError):
            raise DivergenceError(
                f"torch {torch.__version__} has no {path}, which divergence needs. "
                "Upgrade divergence-cli, or use torch 2.13."
            ) from None
    return found


def _wrapped(path: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Replace what `path` names by `wrap` of it."""
    holder, _, name = path.rpartition(".")
    return patched(private(holder), name, wrap(private(path)))


# Dispatch

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")
OpOverload = private("torch._ops.OpOverload")
without_function_modes = private("torch._C.DisableTorchFunction")
_set_frame_compiler = private("torch._C._dynamo.eval_frame.set_eval_frame")
_count_modes = private("torch._C._len_torch_dispatch_stack")
_mode_at = private("torch._C._get_dispatch_stack_at")
_pop_mode = private("torch._C._pop_torch_dispatch_stack")
_push_mode = private("torch._C._push_on_torch_dispatch_stack")


class Mode(TorchDispatchMode):
    """A dispatch mode that lets higher-order ops through and does not import the compiler."""

    supports_higher_order_operators = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if handler := vars(cls).get("__torch_dispatch__"):
            cls.__torch_dispatch__ = _with_autocast_kept(handler)  # type: ignore[method-assign,assignment]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Kernels that call other ops, to which autocast then applies. Each has the op by which a model reaches it.
_MADE_OF_OPS = {
    "aten::_transformer_encoder_layer_fwd": "aten::_transformer_encoder_layer_fwd",
    "aten::_native_multi_head_attention": "aten::_native_multi_head_attention",
    "aten::_trilinear": "aten::bilinear",
}


@cache
def is_made_of_ops(op: Any) -> bool:
    """The kernel of a custom op may be anything."""
    return isinstance(op, OpOverload) and (op.name() in _MADE_OF_OPS or op.namespace not in ("aten", "prim"))


def _with_autocast_kept(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Torch turns autocast off inside a mode. Alone, it does so only for an op that has a rule of its own."""

    def dispatch(mode: Mode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in args if isinstance(each, torch.Tensor))
        first = next(tensors, None) if is_made_of_ops(op) else None
        if first is None or not was_under_autocast(first) or _has_autocast_rule(op, first.device.type):
            return handler(mode, op, types, args, kwargs)
        torch.set_autocast_enabled(first.device.type, True)
        try:
            return handler(mode, op, types, args, kwargs)
        finally:
            torch.set_autocast_enabled(first.device.type, False)

    return dispatch


def was_under_autocast(operand: torch.Tensor) -> bool:
    """Inside a mode: whether autocast was on for the operand's device as the running op was called."""
    if not torch.amp.is_autocast_available(operand.device.type):
        return False
    with private("torch._C._RestorePythonTLSSnapshot")():
        return torch.is_autocast_enabled(operand.device.type)


def _has_autocast_rule(op: Any, device_type: str) -> bool:
    return _has_kernel(_MADE_OF_OPS.get(op.name(), op.name()), f"Autocast{_dispatch_key(device_type)}")


@contextmanager
def unwatched() -> Iterator[None]:
    """Run our own tensor work out of sight of every mode, and of the compiler."""
    compiler = _set_frame_compiler(None)  # our code may be called from a function that is being compiled
    modes = [_pop_mode(None) for _ in range(_count_modes())]
    try:
        with without_function_modes():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)
        _set_frame_compiler(compiler)


def is_active(mode: Mode) -> bool:
    """Whether the mode sees this thread's next op."""
    return any(_mode_at(position) is mode for position in range(_count_modes()))


def push_mode(mode: Mode) -> None:
    """For this thread alone, where to enter the mode would also set flags for the whole process."""
    _push_mode(mode)


def pop_mode(mode: Mode) -> None:
    if _count_modes() and _mode_at(_count_modes() - 1) is mode:
        _pop_mode(None)


@contextmanager
def without_mode(mode: Mode) -> Iterator[None]:
    """Leave a mode for a while. Compiled code runs uncompiled under one."""
    if private("torch.utils._python_dispatch._get_current_dispatch_mode")() is not mode:
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


CAST = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def op_schema(op: Any) -> Any:
    return op._schema


def overload_name(op: Any) -> str:
    return op._overloadname


def decomposition(op: Any) -> Callable[..., Any] | None:
    """The op written in other ops, if torch has it so."""
    return private("torch._decomp.decomposition_table").get(op)


def wrapped_function(name: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Wrap one of the native functions that torch.nn's recurrent layers call."""
    return _wrapped(f"torch._VF.{name}", wrap)


def wrapped_cross_entropy(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    return _wrapped("torch._C._nn.cross_entropy_loss", wrap)


def wrapped_packing(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    return wrapped_function("_pack_padded_sequence", wrap)


# Tensors

transforms_are_active = private("torch._C._are_functorch_transforms_active")  # vmap, grad and their kin
is_transformed = private("torch._C._functorch.is_functorch_wrapped_tensor")  # inside vmap or grad
can_swap_data = private("torch._has_compatible_shallow_copy_type")
_has_storage = private("torch._C._has_storage")
_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
_dispatch_key = private("torch._C._dispatch_key_for_device")
view_base = private("torch.Tensor._base").__get__
_version = private("torch.Tensor._version").__get__


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor was changed in place. Inference tensors do not count."""
    return None if tensor.is_inference() else _version(tensor)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether its ops go to the Python of a subclass. A device that is written in Python does not count."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not is_plain and tensor.device.type != plugin_device_name()


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, whose ops all go to its `__torch_dispatch__`."""

    __torch_function__ = private("torch._C._disabled_torch_function_impl")


def wrapper_like(kind: type[Wrapper], like: torch.Tensor, dtype: torch.dtype) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=dtype, device=like.device)


def storage_id(tensor: torch.Tensor) -> int:
    """A tensor of a lazy device may have no storage, and then stands for itself."""
    plain = tensor.elem if is_awaited(tensor) else tensor  # type: ignore[attr-defined]
    return plain.untyped_storage()._cdata if _has_storage(plain) else id(plain)


def has_own_kernel(op: Any, device_type: str) -> bool:
    """If not, it can only have run through the device's fallback, which computes on the CPU."""
    keys = [_dispatch_key(device_type), "CompositeExplicitAutograd", "CompositeImplicitAutograd"]
    out = getattr(op.overloadpacket, "out", None) or getattr(
        op.overloadpacket, f"{overload_name(op)}_out", op
    )
    return any(_has_kernel(op.name(), key) for key in keys) or _has_kernel(out.name(), keys[0])


# Distributed runs. These names are looked up on use, so that other runs never import them.

# The attributes in which wrappers hold the module that they wrap.
WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_awaited(tensor: torch.Tensor) -> bool:
    """Whether it stands for the result of a collective that is under way."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor. Waiting for a collective that the script has started adds none."""
    return member(tensor, "trigger_wait")() if is_awaited(tensor) else tensor


def local_piece(dtensor: torch.Tensor) -> torch.Tensor:
    return member(dtensor, "_local_tensor")


def is_plain_partial(placement: Any) -> bool:
    """Its subclasses reduce in ways of their own."""
    return type(placement).__name__ == "Partial"


def default_store() -> Any:
    return private("torch.distributed.distributed_c10d._get_default_store")()


def _fsdp_params(module: nn.Module) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = member(module, "_get_fsdp_state")()
    groups = getattr(state, "_fsdp_param_groups", None) or [member(state, "_fsdp_param_group")]
    return [parameter for group in groups if group for parameter in group.fsdp_params]


def fsdp_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """If `fully_shard` was applied to this module: each layer, parameter name and shard that it manages."""
    for parameter in _fsdp_params(module):
        info = member(parameter, "_module_info")
        for layer, name in [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names),
        ]:
            yield layer, name, parameter.sharded_param


def fsdp_mesh_dimensions(module: nn.Module) -> Iterator[tuple[torch.Tensor, int]]:
    """Each shard that it manages, and how many dimensions of that shard's mesh are FSDP's own."""
    for parameter in _fsdp_params(module):
        yield parameter.sharded_param, parameter.mesh_info.mesh.ndim


def own_class(module: nn.Module) -> type:
    """Its class, less the subclass that `fully_shard` or `replicate` made of it."""
    kind = type(module)
    is_made = len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distributed")
    return kind.__bases__[1] if is_made and kind.__name__.endswith(kind.__bases__[1].__name__) else kind


# Autograd

running_node = private("torch._C._current_autograd_node")
next_node_number = private("torch.autograd._get_sequence_nr")


def node_number(node: Any) -> int:
    return node._sequence_nr()


def wrapped_custom_functions(
    around: Callable[[type, tuple[Any, ...], Callable[[], Any]], Any],
) -> AbstractContextManager[None]:
    """Route each `Function.apply`, also one that was bound earlier, through `around(class, args, apply)`."""
    base = private("torch.autograd.function._SingleLevelFunction")

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(kind, args, lambda: super(base, kind).apply(*args, **kwargs))

    return patched(base, "apply", classmethod(apply))


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd = private("torch._C._autograd")
    with ExitStack() as stack:
        while hooks := member(autograd, "_top_saved_tensors_default_hooks")(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def reentrant_checkpoints_allowed() -> AbstractContextManager[None]:
    """They refuse a backward pass that names its leaves."""
    return _wrapped("torch.autograd._is_checkpoint_valid", lambda _: lambda: True)


@contextmanager
def without_checkpointing(tell: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """Run checkpointed code once, like any other, so that its backward pass sees the guided values."""

    def keep_everything(*_: Any, **__: Any) -> Iterator[None]:
        tell("a checkpoint")
        yield

    module, stem = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    with ExitStack() as stack:
        stack.enter_context(
            patched(module.CheckpointFunction, "apply", staticmethod(lambda run, _, *args: run(*args)))
        )
        for name in {stem, *(name for name in dir(module) if name.startswith(stem))}:  # torch 2.14 has two
            stack.enter_context(_wrapped(f"torch.utils.checkpoint.{name}", lambda _: keep_everything))
        yield


# Modules and optimizers

CLIPS_BY_NORM = private("torch.nn.utils.clip_grad._clip_grads_with_norm_").__name__  # behind clip_grad_norm_
STATE_TABLES = ("_parameters", "_buffers")  # the attributes in which a module holds its registered state
# Attributes that are torch's own affair: hooks, children, and an RNN's lists of its own parameters.
BOOKKEEPING = frozenset([*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"]) - set(STATE_TABLES)
refresh_rnn_weights = private("torch.nn.RNNBase._init_flat_weights")


def wrapped_module_call(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Wrap what `module(x)` runs, above `module.compile()` and the hooks."""
    return _wrapped("torch.nn.Module.__call__", wrap)


def inside_compiled_function() -> bool:
    """Whether the running code was called through `torch.compile`. Under a mode, it runs eagerly."""
    frames = traceback.walk_stack(None) if "torch._dynamo" in sys.modules else ()
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in frames)


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those that are set on every module."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = vars(torch.nn.modules.module)
    return any(vars(module).get(name) or everywhere.get(f"_global{name}") for name in names)


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def is_in_state_dict(module: nn.Module, name: str) -> bool:
    return name in module._parameters or (
        name in module._buffers and name not in module._non_persistent_buffers_set
    )


def offloaded_weights(module: nn.Module) -> Any:
    """Those that accelerate keeps for a layer on the host or on disk, by name. None if it keeps none."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    return next((each.weights_map for each in hooks if getattr(each, "offload", False)), None)


def is_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers


def class_name(module: nn.Module) -> str:
    """The class that the user wrote, also once it is compiled, scripted or sharded."""
    original = compiled_original(module)
    if original is not None:
        return class_name(original)
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else own_class(module).__name__


def is_compiled(function: FunctionType) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and compiler_of(function) is not None


def compiler_of(compiled: Any) -> tuple[str, Callable[..., Any]] | None:
    """For what `torch.compile` returned: its back end, and a function that compiles others like it."""
    if isinstance(compiled, FunctionType):
        context = inspect.getclosurevars(compiled).nonlocals.get("self")
    else:
        context = getattr(compiled, "dynamo_ctx", None) if isinstance(compiled, nn.Module) else None
    backend, name = getattr(context, "callback", None), None
    while backend is not None:
        name = getattr(backend, "compiler_name", None) or name
        backend = getattr(
            backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None)
        )
    return (name or "unnamed", context) if context is not None and context.callback else None


def wrapped_back_end(around: Callable[[Any, Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """Route each graph that Dynamo has traced through `around(graph module, compile it)`."""

    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda owner, module, *args: around(module, lambda: call(owner, module, *args))

    return _wrapped("torch._dynamo.output_graph.OutputGraph.call_user_compiler", wrap)


# The functions by which a traced graph changes modes.
SET_GRAD_ENABLED = private("torch._C._set_grad_enabled")
ENTER_AUTOCAST, EXIT_AUTOCAST = private("torch.amp._enter_autocast"), private("torch.amp._exit_autocast")
_COMPUTING_MODULES = (
    "builtins", "math", "_operator", "torch", "torch.functional", "torch.nn.functional", "torch._tensor",
    "torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special",
)  # fmt: skip
_SUBGRAPH_OPS = ("autograd_function_apply", "tag_activation_checkpoint", "cond")


def is_plain_graph_function(function: Any) -> bool:
    """Whether a traced graph's function only computes, or changes a mode that a replay follows."""
    if isinstance(function, private("torch._ops.HigherOrderOperator")):
        return function.name() in _SUBGRAPH_OPS
    changes_mode = function in (SET_GRAD_ENABLED, ENTER_AUTOCAST, EXIT_AUTOCAST)
    is_method = inspect.ismethoddescriptor(function) or function is torch._C._log_api_usage_once
    return changes_mode or is_method or getattr(function, "__module__", None) in _COMPUTING_MODULES


def without_hooks(module: nn.Module) -> nn.Module:
    """A twin of a graph module that runs no hooks when it is called, not even those set on every module."""
    twin = copy.copy(module)
    twin._compiled_call_impl = twin.forward
    return twin


def without_recompile_limit() -> AbstractContextManager[Any]:
    return private("torch._dynamo.config").patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16)


def compiling_on_this_thread() -> AbstractContextManager[Any]:
    """Once a script has ended, Inductor's pool of threads takes no more work."""
    return private("torch._inductor.config").patch(compile_threads=1)


ATTENTION = "_attn_implementation_internal"  # of a Hugging Face configuration


def modules_kept_in_float32(model: Any, is_float16: bool) -> list[str]:
    """Patterns for the parts of a Hugging Face model that its library never narrows."""
    names = ["_keep_in_fp32_modules_strict"]
    if is_float16:
        names.append("_keep_in_fp32_modules")
    return [pattern for name in names for pattern in getattr(model, name, None) or ()]


def built_from_config(kind: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    return kind._from_config(config, dtype=dtype)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile` returned, or None for any other module."""
    return module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None


def drop_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks = type(optimizer._optimizer_step_pre_hooks)()
    optimizer._optimizer_step_post_hooks = type(optimizer._optimizer_step_post_hooks)()


# Loading. These names are looked up on use, so that a missing one breaks only the format that needs it.

CHILDREN = "_modules"
CALLED = ("_compiled_call_impl", "forward")  # the attributes that `module(x)` runs


def member(owner: Any, name: str) -> Any:
    """A private attribute of one of torch's objects, with the same error as `private`."""
    if not hasattr(owner, name):
        raise DivergenceError(
            f"torch {torch.__version__} has no {type(owner).__name__}.{name}, which divergence needs. "
            "Upgrade divergence-cli, or use torch 2.13."
        )
    return getattr(owner, name)


def module_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Its parameters, buffers and children, which can be written here under any name."""
    return [member(module, name) for name in (*STATE_TABLES, CHILDREN)]


def uncompiled_attributes(module: nn.Module) -> dict[str, Any]:
    """The attribute values that undo `module.compile()`, and `torch.compile` of its methods and functions."""
    plain: dict[str, Any] = {"_compiled_call_impl": None} if member(module, "_compiled_call_impl") else {}
    methods = {name: value for kind in reversed(type(module).__mro__) for name, value in vars(kind).items()}
    for name, value in (methods | vars(module)).items():
        # By its code too, because a decorator around a compiled function copies its attributes.
        compiled = isinstance(value, FunctionType) and hasattr(value, "get_compiler_config")
        if compiled and "_dynamo" in value.__code__.co_filename:
            original = member(value, "_torchdynamo_orig_callable")
            plain.setdefault(name, original if name in vars(module) else MethodType(original, module))
    return plain


def copy_state_versions(source: Any, target: Any) -> None:
    """A state_dict says which version of each layer wrote it."""
    target._metadata = getattr(source, "_metadata", None)


def hook_wrapper() -> type:
    return private("torch.nn.modules.module._WrappedHook")


def pickled_globals(stream: IO[bytes]) -> set[str]:
    """The names in the stream's next pickle. Nothing is evaluated."""
    return private("torch._weights_only_unpickler.get_globals_in_pkl")(stream)


def always_allowed_globals() -> dict[str, Any]:
    return private("torch._weights_only_unpickler._get_allowed_globals")()


def storage_dtype(class_name: str) -> torch.dtype:
    return member(torch.serialization.StorageType(class_name), "_dtype")


def recurrent_function(name: str) -> Any:
    return private(f"torch._VF.{name}")


def parse_schema(text: str) -> Any:
    return private("torch._C.parse_schema")(text)


class SavedScript:
    """One module of a TorchScript archive. `torch.jit.load` would hide the functions that it calls."""

    def __init__(self, module: Any, unit: Any) -> None:
        self.type, self.attribute = member(module, "_type")(), module.getattr
        self.find_function = unit.find_function
        self.methods = {n: member(module, "_get_method")(n) for n in member(module, "_method_names")()}
        self.parameters = dict(private("torch._C.ParameterDict")(module).items())
        self.buffers = dict(private("torch._C.BufferDict")(module).items())
        self.children = {n: SavedScript(m, unit) for n, m in private("torch._C.ModuleDict")(module).items()}

    @classmethod
    def load(cls, data: bytes) -> SavedScript:
        unit, read = torch.jit.CompilationUnit(), private("torch._C.import_ir_module_from_buffer")
        return cls(read(unit, data, torch.device("cpu"), {}, False), unit)

    def rnn_weight_names(self, attribute: str) -> list[str] | None:
        """The parameters in this attribute, if it is an RNN's list of its own."""
        return self.attribute("_flat_weights_names") if attribute == "_flat_weights" else None


# Settings

plugin_device_name = private("torch._C._get_privateuse1_backend_name")
precision = private("torch._C._get_fp32_precision_getter")  # of a back end and an op
set_precision = private("torch._C._set_fp32_precision_setter")
flags_unfrozen = private("torch.backends.__allow_nonbracketed_mutation")  # torch's test helpers freeze them


def set_deterministic(mode: int) -> None:
    # The public setter also imports the compiler's configuration, which takes a second.
    private("torch._C._set_deterministic_algorithms")(mode > 0, warn_only=mode == 1)
