"""Loops compiled by Numba and run on torch's own CPU threads. No C compiler is needed.

Numba's `prange` would start a second pool that fights with torch's, or change the settings of the first.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from torch import Tensor

from skerry import private_apis
from skerry.kernels.common import Array

OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
INT32 = ir.IntType(32)
POINTER = cgutils.voidptr_t
_PARALLEL = private_apis.openmp_parallel_address()

TILE_ROWS = 4
TILE_COLUMNS = 16

# Decorators for the functions that a kernel calls
inlined = numba.njit(inline="always")
# Not inlined, it would round in one way just after compiling, and in another when it is loaded from the cache.
helper = numba.njit(fastmath={"reassoc", "contract"}, forceinline=True, **OPTIONS)


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """A decorator. It makes `run(jobs, *args)`, which calls `body(job, *args)` for each job, on all threads.

    It compiles on its first use, and takes no tensors: see `as_array`. Sums may be added up in any order.
    """

    @intrinsic
    def on_all_threads(_: Any, shared: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            start, work = (context.get_constant(types.intp, at) for at in (_PARALLEL, _worker(body, shared).address))
            kind = ir.FunctionType(ir.VoidType(), [work.type, POINTER, INT32, INT32])
            pointer = builder.bitcast(cgutils.alloca_once_value(builder, values[0]), POINTER)
            builder.call(builder.inttoptr(start, kind.as_pointer()), [work, pointer, INT32(0), INT32(0)])

        return types.void(shared), emit

    @numba.njit(nogil=True, no_cfunc_wrapper=True)
    def launch(jobs: int, *args: Any) -> None:
        on_all_threads((0, jobs, args))

    return launch


@functools.cache
def _worker(body: Any, kinds: Any) -> Any:
    """`_work` for one body and its argument types. It is compiled once a machine, and kept in Numba's cache."""
    work = FunctionType(_work.__code__, globals() | {"_body": helper(body)})
    # Numba notices a change to one file only, and processes that add to one name's entries at once can mix them up.
    sources = [Path(file).read_bytes() for file in (__file__, body.__code__.co_filename)]
    constants = inspect.getclosurevars(body).nonlocals, llvmlite.binding.get_host_cpu_features().flatten()
    work.__qualname__ = hashlib.sha256(repr((body.__qualname__, sources, constants, kinds)).encode()).hexdigest()[:32]
    signature = types.void(types.CPointer(kinds))
    try:
        return numba.cfunc(signature, cache=True)(work)
    except RuntimeError, OSError:  # no folder can be written
        return numba.cfunc(signature)(work)


_body: Any = None


def _work(shared: Any) -> None:
    # Jobs are taken, not dealt out, so that a slow core holds nobody up.
    _, jobs, args = shared[0]
    job = _take(shared)
    while job < jobs:
        _body(job, *args)
        job = _take(shared)


def as_array(tensor: Tensor) -> Array:
    """A tensor's values in row order, with bf16 as its bits: see `to_fp32` and `to_element`. Gradients must be off."""
    return np.ascontiguousarray((tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy())


def as_tensor(values: Array) -> Tensor:
    """The inverse of `as_array`. Results are made as arrays, because a call into torch costs several times as much."""
    return torch.from_numpy(values).view(torch.bfloat16) if values.dtype == np.uint16 else torch.from_numpy(values)


@intrinsic
def _take(_: Any, counter: Any) -> Any:
    """The number that `counter` points to, which goes up by one."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        one = ir.IntType(64)(1)
        return builder.atomic_rmw("add", builder.bitcast(values[0], one.type.as_pointer()), one, "monotonic")

    return types.int64(counter), emit


@intrinsic
def prefetch(_: Any, array: Any, byte: Any) -> Any:
    """Start reading a line of `array` into the second-level cache. A `byte` past its end does no harm."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [POINTER, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        data = context.make_array(array)(context, builder, values[0]).data
        builder.call(function, [cgutils.pointer_add(builder, data, values[1], POINTER), INT32(0), INT32(2), INT32(1)])

    return types.void(array, types.int64), emit


@intrinsic
def multiply_tile(_: Any, total: Any, left: Any, right: Any, row: Any, column: Any, adds: Any) -> Any:
    """Writes or `adds` one tile of `left @ right` to `total`. From plain loops, LLVM keeps no sums in registers."""
    vector = ir.VectorType(ir.FloatType(), TILE_COLUMNS)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [
            context.make_array(kind)(context, builder, x) for kind, x in zip(signature.args[:3], values, strict=False)
        ]

        def at(which: int, *index: Any) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, signature.args[which], arrays[which], index)
            return pointer if which == 1 else builder.bitcast(pointer, vector.as_pointer())

        rows, column = [builder.add(values[3], values[3].type(step)) for step in range(TILE_ROWS)], values[4]
        before = (builder.select(values[5], builder.load(at(0, row, column), align=4), vector(None)) for row in rows)
        sums = [cgutils.alloca_once_value(builder, value) for value in before]
        with cgutils.for_range(builder, builder.extract_value(arrays[1].shape, 1)) as loop:
            factors = builder.load(at(2, loop.index, column), align=4)
            for row, sum_ in zip(rows, sums, strict=True):
                one = builder.insert_element(vector(None), builder.load(at(1, row, loop.index)), INT32(0))
                each = builder.shuffle_vector(one, one, ir.VectorType(INT32, TILE_COLUMNS)(None))
                product = builder.fmul(each, factors, flags=["contract"])
                builder.store(builder.fadd(builder.load(sum_), product, flags=["contract"]), sum_)
        for row, sum_ in zip(rows, sums, strict=True):
            builder.store(builder.load(sum_), at(0, row, column), align=4)

    return types.void(total, left, right, types.int64, types.int64, types.boolean), emit


@numba.njit(fastmath={"contract"}, forceinline=True, **OPTIONS)
def exp(x: Any) -> Any:
    """e^x in fp32, in a form that can be vectorised. It stays between e^-87 and e^88, and keeps a NaN."""
    f = np.float32
    x = f(-87) if x < f(-87) else x
    x = f(88) if x > f(88) else x
    rounded = f(x * f(1.44269504) + f(12583039))  # 1.5 * 2^23 + 127: the low bits become the exponent of 2^n
    n = rounded - f(12583039)
    r = x - n * f(0.693359375) + n * f(2.12194440e-4)  # ln 2 in two parts, of which the first multiplies exactly
    series = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * series)))
    return series * np.uint32(rounded.view(np.uint32) << 23).view(np.float32)


def to_fp32(element: Any) -> Any:
    """An array's element as an fp32 number."""


def to_element(number: Any, array: Any) -> Any:
    """An fp32 number as an element of `array`."""


@overload(to_fp32, jit_options=OPTIONS, strict=False)
def _to_fp32(element: Any) -> Any:
    if element == types.uint16:
        return lambda element: np.uint32(np.uint32(element) << 16).view(np.float32)
    return lambda element: element


@overload(to_element, jit_options=OPTIONS, strict=False)
def _to_element(number: Any, array: Any) -> Any:
    def nearest_even(number: Any, array: Any) -> Any:
        bits = np.float32(number).view(np.uint32)
        return np.uint16(np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    return nearest_even if array.dtype == types.uint16 else lambda number, array: number
