"""TensorFlow's state that belongs to no layer: its op seeds, and variables that are held elsewhere."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from divergence.sides.patching import patched

_OWN_SEED = 0x5EED_D1FF


@contextmanager
def own_op_seeds() -> Iterator[None]:
    """An op's generator lives on in a kernel that is cached by its seeds, so ours must be other ones."""
    with patched(context.context(), "_seed", _OWN_SEED), patched(context.context(), "_rng", random.Random()):
        yield


@contextmanager
def writes_undone() -> Iterator[None]:
    """Put back every variable that this thread changes. Whatever writes to one asks for its handle first."""
    handle_of, thread = BaseResourceVariable.handle.fget, threading.get_ident()
    before: dict[int, tuple[Any, Any]] = {}

    def noted(variable: Any) -> Any:
        handle = handle_of(variable)
        if id(handle) not in before and threading.get_ident() == thread and not tf.is_symbolic_tensor(handle):
            with tf.init_scope():
                if tf.raw_ops.VarIsInitializedOp(resource=handle):
                    before[id(handle)] = handle, _read(handle, variable.dtype)
        return handle

    try:
        with patched(BaseResourceVariable, "handle", property(noted)):
            yield
    finally:
        for handle, old in before.values():
            new = _read(handle, old.dtype)
            if not np.array_equal(new.numpy(), old.numpy()):
                tf.raw_ops.AssignVariableOp(resource=handle, value=old)


def _read(handle: Any, dtype: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


@contextmanager
def twins_of_traced_variables(twins: dict[int, tuple[Any, Any]]) -> Iterator[None]:
    """One that is made in a `tf.function` has no value until that runs, and by then it may have another.

    `twins` gets, by its id, the variable and a second one that keeps its first value.
    """

    def create(make: Any, **options: Any) -> Any:
        if tf.executing_eagerly():
            return make(**options)
        start = options["initial_value"]
        options["initial_value"] = start() if callable(start) else start
        variable = make(**options)
        twins[id(variable)] = variable, make(**{**options, "trainable": False})
        return variable

    with tf.variable_creator_scope(create):
        yield
