"""How much memory, and how many cores, a run may use."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_bytes(device: Any, processes: int = 1) -> int:
    """What the device can still give. On the CPU `processes` share it, within every cgroup and `ulimit -v`."""
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process, room = psutil.Process(), [psutil.virtual_memory().available // processes]
    used = process.memory_info()
    room += [limit // processes - (used.rss - getattr(used, "shared", 0)) for limit in _cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(address_space - used.vms)
    return max(min(room), 0)


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and all above it, in either version. SLURM limits the job's, not the task's."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, file = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
            for group in (own := Path(name.lstrip("/")), *own.parents):
                if (path := root / group / file).exists() and (limit := path.read_text().strip()).isdigit():
                    yield int(limit)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
