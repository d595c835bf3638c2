"""How a sorted, perturbed graph gets to the layers of a model that only passes `edge_index` on."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from graphadv_kernels import Adjacency


@dataclass(eq=False)
class Handover:
    """Rides on an alias of `edge_index`, so there is no global state.

    A layer that is called with the alias, and with `edge_weight` or no weights, aggregates over
    `adjacency` instead, and adds itself to `reached`. Edges that the model derives from the alias
    are new tensors, which carry nothing.
    """

    adjacency: Adjacency  # may be rectangular, and may have more edges than `edge_index`, in another order
    edge_index: Tensor  # these two are what the model is given; the first may be a sparse `adj_t`
    edge_weight: Tensor | None = None
    # From values of the given edges to those of `adjacency`: repeats give their mean or, with
    # False, their sum, and candidates get 0. None if both have the same edges in the same order.
    on_edges: Callable[[Tensor, bool], Tensor] | None = None
    listed: int = 0  # how many edges `on_edges` takes
    unweighted: bool = False  # whether the given weights are all 1
    reached: list[nn.Module] = field(default_factory=list)
    missed: dict[nn.Module, str] = field(default_factory=dict)  # layers that got the alias in vain, and why

    def alias(self) -> Tensor:
        alias = self.edge_index.detach()
        alias.graphadv_handover = self  # type: ignore[attr-defined]
        alias.detach = self.alias  # type: ignore[method-assign]  # a reentrant checkpoint replays detached inputs
        return alias
