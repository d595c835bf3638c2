"""The device of a run, and its random state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def choose_device(given: Any) -> torch.device:
    """A GPU without a number is this process's own, under torchrun too."""
    if torch.cuda.is_available() and str(given) in ("None", "cuda"):
        given = f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}"
    try:
        return torch.empty(0, device=given or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {given!r} cannot be used: {error}") from None


def gains_from_bf16(device: torch.device, backend: str) -> bool:
    """On any CPU, our kernels move half the bytes. Torch's operators need bf16 instructions."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and backend != "reference"


def seed_torch(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def own_random_state(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds torch for the block, and gives the caller's state back afterwards."""
    gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if gpu else []), torch.cuda.device(device if gpu else -1):
        seed_torch(device, seed)
        yield
