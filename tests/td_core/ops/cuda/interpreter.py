"""Makes Triton's interpreter refuse what on a GPU would quietly corrupt memory."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def tensors_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif hasattr(argument, "data_ptr"):
            yield argument


def span(tensor):
    """The bytes from a tensor's first value to its last, which for a slice has gaps."""
    if isinstance(tensor, Imagined):
        return tensor.span
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def set_up_once(patch):
    """The interpreter sets up the language again at every call of a helper: most of its time."""
    done, set_up, launch = set(), interpreter._patch_lang, GridExecutor.__call__

    def once_per_module(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return set_up(function)

    def afresh(executor, *args, **constants):
        done.clear()
        launch(executor, *args, **constants)

    patch.setattr(interpreter, "_patch_lang", once_per_module)
    patch.setattr(GridExecutor, "__call__", afresh)


def round_as_a_gpu(patch):
    """Left alone, it truncates to bfloat16, multiplies that as integers, and ignores TF32."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def rounding_cast(builder, values, dtype):
        if (values.dtype.scalar, dtype.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, values, dtype)
        bits = torch.tensor(values.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def as_multiplied(values, precision):
        if values.dtype.scalar == tl.bfloat16:
            bits = values.data.astype(np.uint32) << 16
        else:
            bits = values.data.view(np.uint32) & (0xFFFFE000 if precision == "TF32" else 0xFFFFFFFF)
        return TensorHandle(bits.view(np.float32), tl.float32)

    def tensor_core_dot(builder, a, b, total, precision, *rest):
        a, b = (as_multiplied(values, precision.name) for values in (a, b))
        return dot(builder, a, b, total, precision, *rest)

    patch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    patch.setattr(InterpreterBuilder, "create_dot", tensor_core_dot)


def check_bounds(patch):
    """Every unmasked load and store must fall inside one of the launch's tensors."""
    extents, launch = [], GridExecutor.__call__

    def noting_extents(executor, *args, **constants):
        extents[:] = [(t.data_ptr(), t.data_ptr() + span(t)) for t in tensors_in(args)]
        launch(executor, *args, **constants)

    def check(pointers, mask):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if at.size:
            low, high = int(at.min()), int(at.max())
            assert any(start <= low and high < stop for start, stop in extents), "out of bounds"

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def checked_load(builder, pointers, mask, *rest):
        check(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, values, mask, *rest):
        check(pointers, mask)
        return store(builder, pointers, values, mask, *rest)

    patch.setattr(GridExecutor, "__call__", noting_extents)
    patch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    patch.setattr(InterpreterBuilder, "create_masked_store", checked_store)


class Imagined:
    """A meta tensor, given an address far from any other's."""

    def __init__(self, tensor, address):
        self.dtype, self.span, self.data_ptr = tensor.dtype, span(tensor), lambda: address


def trace_addresses(patch):
    """Runs only each launch's last program, on float32 meta tensors, touching no memory.

    Returns a list that gets, per launch, the largest byte offset that was reached. A 32-bit offset
    that wrapped around is either out of bounds or too small.
    """
    reached, spacing = [], 2**44

    def last_program(executor, *args, **constants):
        addresses = iter(range(spacing, 2**62, spacing))

        def imagine(x):
            if isinstance(x, tuple):
                return tuple(map(imagine, x))
            return Imagined(x, next(addresses)) if hasattr(x, "data_ptr") else x

        (programs,), executor.grid = executor.grid, (1,)
        patch.setattr(
            InterpreterBuilder, "set_grid_idx", lambda self, *_: at_program(self, programs - 1)
        )
        reached.append(0)
        checked(executor, *imagine(args), **constants)

    def at_program(builder, number):
        builder.grid_idx = (number, 0, 0)

    def note(builder, pointers, *rest):
        reached[-1] = max(reached[-1], int((pointers.data % spacing).max()))

    def ones(builder, pointers, *rest):
        note(builder, pointers)
        dtype = pointers.get_element_ty()
        return TensorHandle(np.ones(pointers.data.shape, interpreter._get_np_dtype(dtype)), dtype)

    patch.setattr(GridExecutor, "_init_args_hst", lambda self, args, constants: (args, constants))
    patch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
    patch.setattr(InterpreterBuilder, "create_masked_load", ones)
    patch.setattr(InterpreterBuilder, "create_masked_store", note)
    check_bounds(patch)
    checked = GridExecutor.__call__
    patch.setattr(GridExecutor, "__call__", last_program)
    return reached
