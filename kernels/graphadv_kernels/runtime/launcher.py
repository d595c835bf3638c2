"""Compiles Numba kernels and runs them on torch's own threads.

A kernel is serial code, `body(task, tasks, ...)`, that does one of `tasks` shares of the work.
Threads claim shares from a counter. A result never depends on which thread ran which share.
Numba's thread pool is never started: it would compete with torch's, change torch's thread count
and abort in forked workers.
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
from numba import types
from numba.extending import intrinsic

# Annotations of kernel arguments. Each is a bare pointer; None arrives as the null pointer.
Int32s = Annotated[Any, "int32"]
Int64s = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]
Stored = Annotated[Any, "stored"]  # the kernel's dtype; bf16 travels as uint16
Reals = Annotated[Any, "real"]  # the type that the kernel's dtype is summed in

_STORED = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "uint16"}
_STORED |= {torch.int32: "int32", torch.int64: "int64"}
_TASK_WORK = 1 << 15  # about 10 µs, in the unit of `work`: one simple operation on one vector
_MAX_TASKS = 512
_NUMBERS = frozenset([int, bool, float])

_compiling = threading.RLock()
_forked = False


def _after_fork() -> None:
    global _forked, _compiling
    _forked, _compiling = True, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _openmp is not None:
    _openmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _openmp.restype = None


def task_count(work: int) -> int:
    """How many shares a job is cut into. It does not depend on the number of threads."""
    return min(work // _TASK_WORK + 1, _MAX_TASKS)


def thread_count() -> int:
    """Torch's thread count, or 1 in a forked child, which has lost its parent's threads."""
    return 1 if _forked else torch.get_num_threads()


class Kernel:
    """A compiled kernel. Call it with the number of tasks, then the body's own arguments."""

    def __init__(self, body: Callable[..., None], dtype: torch.dtype, name: str) -> None:
        kinds = [_numba_type(hint, dtype) for hint in list(body.__annotations__.values())[2:-1]]
        codes = "".join("d" if kind == types.float64 else "q" for kind in kinds)
        self._layout = struct.Struct(f"qq{codes}")
        self._words = ctypes.c_int64 * (2 + len(kinds))
        # Symbols are named after functions, and the code cached by all processes shares one
        # namespace. With one name for all specialisations, a width could run another's body.
        body.__qualname__ = f"{name}_body"
        # Passed as globals, these stay out of Numba's cache key, which the name stands in for.
        scope = {
            "__name__": __name__,
            "_body": numba.njit(body, error_model="numpy", no_cpython_wrapper=True, _nrt=False),
            "_arguments": _unpacker(kinds),
            "_claim": _claim,
        }
        worker = FunctionType(_worker.__code__, scope)
        worker.__qualname__ = f"{name}_{_source_digest()}"
        signature = types.void(types.CPointer(types.int64))
        try:
            self._compiled = numba.cfunc(signature, cache=True)(worker)
        except RuntimeError:  # there is nowhere to write a cache
            self._compiled = numba.cfunc(signature)(worker)
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._compiled.address)

    def __call__(self, tasks: int, *arguments: Any) -> None:
        words = self._words()
        values = [0 if a is None else a if type(a) in _NUMBERS else a.data_ptr() for a in arguments]
        self._layout.pack_into(words, 0, 0, tasks, *values)
        threads = thread_count() if tasks > 1 else 1
        if threads == 1:
            self._run(words)
        elif _openmp is not None:
            _openmp(self._compiled.address, words, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._run, [words] * threads))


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
    task = _claim(words)
    while task < words[1]:
        _body(task, words[1], *_arguments(words))  # noqa: F821
        task = _claim(words)


@intrinsic
def _claim(typing: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], context.get_constant(types.int64, 1), "monotonic")

    return types.int64(words), emit


def _unpacker(kinds: list[Any]) -> Any:
    @intrinsic
    def unpack(typing: Any, words: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = []
            for position, kind in enumerate(kinds, start=2):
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
