"""What one call of an accelerated layer shares, and how it reports that it cannot be served."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from graphadv.handover import Handover
from graphadv.swap.graphs import GraphCache


class NotAccelerated(UserWarning):
    """Names layers that run as stock PyG, or that a perturbation does not reach, and why."""


class Unserved(RuntimeError):
    """The layer did something that its stand-in tensors cannot follow. The call starts again without them."""


@dataclass(eq=False)
class Scope:
    """One call of one layer."""

    cache: GraphCache
    backend: str
    kernels: bool = True  # otherwise only plain PyTorch runs, and the layer is steered for its weights alone
    static: bool = False  # under a compiler or a tracer: no shape may depend on the edges' ids
    confirmed: set[Any] | None = None  # the forms of message that agreed with stock; None if none is checked
    fused: bool | None = None  # whether a kernel aggregated messages; None before any aggregation
    handovers: list[Handover] = field(default_factory=list)
    weights_used: bool = False
    stand_ins: list[weakref.ref[Any]] = field(default_factory=list)
