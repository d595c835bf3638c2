"""Compiles Numba kernels and runs them on torch's own threads.

A kernel is serial code, `body(task, tasks, ...)`, that does one of `tasks` parts of the work.
A thread first claims tasks from its own range, the one that torch's operators give it too, so that
rows stay in one core's cache. Then it helps the others. A result never depends on who ran a task.
Numba's thread pool is never started: it would compete with torch's, change torch's thread count
and abort in forked workers. This is the only module that uses private parts of Numba.
"""

import ctypes
import hashlib
import os
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from graphadv_kernels.runtime.dispatch import ORDINARY, materialised
from graphadv_kernels.runtime.torch_private import openmp

# Annotations of kernel arguments. Each is a bare pointer; None arrives as the null pointer.
Int32s = Annotated[Any, "int32"]
Int64s = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]
Stored = Annotated[Any, "stored"]  # the kernel's dtype; bf16 travels as uint16
Reals = Annotated[Any, "real"]  # the type that the kernel's dtype is summed in

# Kernels allocate nothing, so Numba's reference counting is turned off. Its only switch is private.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
device_function = register_jitable(forceinline=True, **_OPTIONS)  # marks a function that kernels may call

_STORED = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "uint16"}
_STORED |= {torch.int32: "int32", torch.int64: "int64"}
_TASK_WORK = 1 << 14  # about 5 µs, in the unit of `work`: one simple operation on one vector
_MAX_TASKS = 512
_COUNTERS, _LINE = 32, 8  # in words: where the ranges' counters start, and how far apart they are

_compiling = threading.RLock()
_forked = False


def _after_fork() -> None:
    global _forked, _compiling
    _forked, _compiling = True, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

_openmp, _thread_number = openmp()


def task_count(work: int) -> int:
    """How many tasks a job is cut into. It does not depend on the number of threads.

    A power of two lets the threads' ranges meet where torch's do.
    """
    return 1 << (work // _TASK_WORK).bit_length() if work < _TASK_WORK * _MAX_TASKS else _MAX_TASKS


def thread_count() -> int:
    """Torch's thread count, or 1 in a forked child, which has lost its parent's threads."""
    return 1 if _forked else torch.get_num_threads()


class Kernel:
    """A compiled kernel. Call it with the number of tasks, then the body's own arguments."""

    def __init__(self, body: Callable[..., None], dtype: torch.dtype, name: str) -> None:
        kinds = [_numba_type(hint, dtype) for hint in list(body.__annotations__.values())[2:-1]]
        codes = "".join("d" if kind == types.float64 else "q" for kind in kinds)
        self._layout = struct.Struct(f"qqq{codes}")  # tasks, threads, omp_get_thread_num, arguments
        self._pointers = [at for at, kind in enumerate(kinds) if isinstance(kind, types.CPointer)]
        assert self._layout.size <= 8 * _COUNTERS
        # Symbols are named after functions, and the code cached by all processes shares one
        # namespace. With one name for all specialisations, a width could run another's body.
        body.__qualname__ = f"{name}_body"
        # Passed as globals, these stay out of Numba's cache key, which the name stands in for.
        scope = {
            "__name__": __name__,
            "_body": numba.njit(body, no_cpython_wrapper=True, **_OPTIONS),
            "_arguments": _unpacker(kinds),
            **{name: globals()[name] for name in ("_claim", "_own_range", "_COUNTERS", "_LINE")},
        }
        worker = FunctionType(_worker.__code__, scope)
        worker.__qualname__ = f"{name}_{_source_digest()}"
        signature = types.void(types.CPointer(types.int64))
        try:
            self._compiled = numba.cfunc(signature, cache=True, error_model="numpy")(worker)
        except RuntimeError:  # there is nowhere to write a cache
            self._compiled = numba.cfunc(signature, error_model="numpy")(worker)
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._compiled.address)

    def __call__(self, tasks: int, *arguments: Any) -> None:
        threads = thread_count() if tasks > 1 else 1
        words = _words(threads)()
        values, copies = list(arguments), []
        for at in self._pointers:
            if (tensor := values[at]) is None:
                values[at] = 0
            elif type(tensor) in ORDINARY and not tensor.is_neg() and (address := tensor.data_ptr()):
                values[at] = address
            else:  # meta and zero tensors have no address
                copies.append(materialised(tensor))
                values[at] = copies[-1].data_ptr()
        self._layout.pack_into(words, 0, tasks, threads, _thread_number, *values)
        if threads == 1:
            self._run(words)
        elif _openmp is not None:
            _openmp(self._compiled.address, words, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._run, [words] * threads))


@cache
def _words(threads: int) -> Any:
    return ctypes.c_int64 * (_COUNTERS + _LINE * threads)


def kernel(factory: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Turn `factory(dtype, *constants) -> body` into a cached source of compiled kernels."""

    @cache
    @wraps(factory)
    def specialised(dtype: torch.dtype, *constants: int) -> Kernel:
        parts = (factory.__module__.split(".")[-2], factory.__name__, _STORED[dtype], *constants)
        with _compiling:
            return Kernel(factory(dtype, *constants), dtype, "_".join(map(str, parts)).replace("-", "m"))

    return specialised


_body: Any
_arguments: Any


def _worker(words: Any) -> None:
    tasks, threads = words[0], words[1]
    own = _own_range(words[2]) if threads > 1 and words[2] else 0
    for turn in range(threads):
        part = (own + turn) % threads
        first, stop = tasks * part // threads, tasks * (part + 1) // threads
        while True:
            task = first + _claim(words, _COUNTERS + _LINE * part)
            if task >= stop:
                break
            _body(task, tasks, *_arguments(words))  # noqa: F821


@intrinsic
def _claim(typing: Any, words: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.gep(args[0], [args[1]])
        return builder.atomic_rmw("add", counter, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(words, types.int64), emit


@intrinsic
def _own_range(typing: Any, function: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(types.int64), emit


def _unpacker(kinds: list[Any]) -> Any:
    @intrinsic
    def unpack(typing: Any, words: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = []
            for position, kind in enumerate(kinds, start=3):
                word = builder.gep(args[0], [context.get_constant(types.int64, position)])
                pointer = context.get_value_type(kind).as_pointer()
                values.append(builder.load(builder.bitcast(word, pointer)))
            return context.make_tuple(builder, signature.return_type, values)

        return types.Tuple(kinds)(words), emit

    return unpack


def _numba_type(hint: Any, dtype: torch.dtype) -> Any:
    if hint in (int, bool, float):
        return types.float64 if hint is float else types.int64
    real = "float64" if dtype == torch.float64 else "float32"
    name = hint.__metadata__[0]
    return types.CPointer(getattr(types, {"stored": _STORED[dtype], "real": real}.get(name, name)))


@cache
def _source_digest() -> str:
    """Changes with any kernel or helper. Numba itself watches only the worker's own file."""
    root = Path(__file__).parents[1]
    files = sorted(root.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
