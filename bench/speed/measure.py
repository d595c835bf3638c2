"""Interleaved timing, peak memory and Markdown tables."""

import ctypes
import gc
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from graphadv_kernels.runtime.memory import _pool

Job = Callable[[], Any]
Row = dict[str, Any]

FAIR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 46)}  # for another process


def fair_allocator() -> None:
    """From now on glibc keeps freed memory, as our pool does, so a peer's large temporaries cost no page faults."""
    if platform.libc_ver()[0] == "glibc":
        mmap_max, trim_threshold, libc = -4, -1, ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def in_new_process(function: Any, *arguments: Any, environment: Mapping[str, str] = {}, **named: Any) -> Any:
    """The JSON result of a call in a process of its own, which starts with the stock allocator."""
    call = f"{function.__name__}(*{arguments!r}, **{named!r})"
    code = f"import json; from {function.__module__} import *; print(json.dumps({call}))"
    printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], env=os.environ | dict(environment))
    return json.loads(printed.splitlines()[-1])


def seconds(job: Job, calls: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    wait()
    return (time.perf_counter() - start) / calls


def interleaved(jobs: Mapping[str, Job], rounds: int = 5, warm: bool = True) -> dict[str, list[float]]:
    """Seconds for a call of each job, once in each round, so that a noisy spell hits all alike."""
    calls = dict.fromkeys(jobs, 1)
    for name, job in jobs.items() if warm else ():
        if seconds(job) < 0.02 or name.startswith("ours"):  # its first call may have compiled
            calls[name] = math.ceil(0.02 / seconds(job))
    found: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            found[name].append(seconds(job, calls[name]))
    return found


def fastest(times: Mapping[str, list[float]], prefix: str) -> list[float]:
    return min((t for name, t in times.items() if name.startswith(prefix)), key=statistics.median)


def ratio(theirs: list[float], ours: list[float]) -> list[float]:
    """The median, the least and the greatest ratio over the rounds."""
    each = [a / b for a, b in zip(theirs, ours, strict=False)]
    return [statistics.median(each), min(each), max(each)]


def milliseconds(times: list[float]) -> float:
    return 1e3 * statistics.median(times)


def status_gib(field: str) -> float:
    """A figure of this process from Linux: "VmRSS" now, or "VmHWM" at its peak."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def reset_peak() -> float:
    """Start "VmHWM" again from the memory that is resident now, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_gib("VmRSS")


def peaks() -> Row:
    """The most memory that this process has held, on the host and on any GPU."""
    on_gpu = torch.cuda.max_memory_allocated() / 2**30
    return {"peak GiB": status_gib("VmHWM")} | ({"on the GPU, GiB": on_gpu} if on_gpu else {})


def extra_gib(job: Job, device: str) -> float:
    """The peak memory that a call adds."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 2**30
    _pool.free.clear()  # memory that is held for reuse would hide the call's need
    ctypes.CDLL(None).malloc_trim(0)
    resident = reset_peak()
    job()
    return status_gib("VmHWM") - resident


def assert_same(ours: Iterable[torch.Tensor], theirs: Iterable[torch.Tensor], tolerance: float) -> None:
    for one, other in zip(ours, theirs, strict=True):
        error = float((one.detach().float() - other.detach().float()).norm() / other.detach().float().norm())
        if not error <= tolerance:
            raise AssertionError(f"a peer computes something else: the relative error is {error:.2g}")


def hardware(device: str) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    kind = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return f"CPU ({kind}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def markdown(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, list):
            return f"{value[0]:.1f}× ({value[1]:.1f}–{value[2]:.1f})"
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        return "" if value is None else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name)) for name in names] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
