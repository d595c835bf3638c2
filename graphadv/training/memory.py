"""How much memory a run may use."""

from pathlib import Path
from typing import Any

import psutil
import torch

_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def available_bytes(device: Any) -> int:
    """What the device can still give: on the CPU, also within the container's and `ulimit -v`."""
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process, room = psutil.Process(), [psutil.virtual_memory().available]
    used = process.memory_info()
    for path in map(Path, _CGROUP_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            room.append(int(limit) - (used.rss - getattr(used, "shared", 0)))
    if hasattr(psutil, "RLIMIT_AS") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(address_space - used.vms)
    return max(min(room), 0)


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
