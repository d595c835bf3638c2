"""Many sets of flips, tried on a graph that is sorted once."""

import torch
from torch import Tensor

from graphadv.attacks.harm import Harm
from graphadv.attacks.pairs import find
from graphadv.attacks.victim import Victim
from graphadv_kernels import Graph


class Block:
    """The clean edges and some absent pairs. Flipping any of them only rewrites weights.

    A model whose gradient cannot be trusted may count an edge of weight 0, so it gets real edges instead.
    """

    def __init__(self, victim: Victim) -> None:
        self.victim, self.pairs, self.weighs = victim, victim.pairs, victim.gradient_fault is None

    def hold(self, keys: Tensor) -> None:
        """From now on, any of these keys may be flipped."""
        if not self.weighs:
            return
        victim, pairs, self.edges = self.victim, self.pairs, self.pairs.edges  # which frees the last block's
        self.absent = keys[~pairs.has(keys)].unique()
        edges = pairs.added(self.absent)
        self.edges = edges._replace(edge_index=Graph(edges.edge_index, pairs.nodes, victim.model.backend))  # type: ignore[arg-type]
        self.forward = (edges.edge_index[0] < edges.edge_index[1]) | (not pairs.symmetric)
        present = len(pairs.keys) + 1  # the last stands for the self-loops
        places = torch.arange(present + len(self.absent), dtype=torch.int32, device=keys.device)
        self.of_edge = torch.cat([pairs.of_edge, places[present:].repeat(1 + pairs.symmetric)])
        self.clean = (places < present).to(victim.clean.dtype)

    def output(self, flips: Tensor) -> Tensor:
        if not self.weighs:
            return self.victim.output(self.pairs.flipped(flips))
        return self._run(self._presence(flips).index_select(0, self.of_edge))

    def slopes(self, flips: Tensor, keys: Tensor, harm: Harm, push: Tensor) -> Tensor:
        """How far flipping each of `keys` as well would move the output along `push`, by the gradient.

        The answer is 2 × keys: through the edge into a pair's first node, and through that into its second.
        """
        presence = self._presence(flips)
        with torch.enable_grad():
            factor = presence.index_select(0, self.of_edge).requires_grad_()
            grad = torch.autograd.grad(harm.along(self._run(factor), push), factor)[0]
        slopes = presence.new_zeros(2 * len(presence)).index_add_(0, 2 * self.of_edge + self.forward, grad.nan_to_num())
        places = self._places(keys)
        return slopes.view(-1, 2)[places].t() * (1 - 2 * presence[places])

    def _places(self, keys: Tensor) -> Tensor:
        known, at = find(self.pairs.keys, keys)
        return torch.where(known, at, len(self.pairs.keys) + 1 + torch.searchsorted(self.absent, keys))

    def _presence(self, flips: Tensor) -> Tensor:
        places = self._places(flips)
        return self.clean.index_copy(0, places, 1 - self.clean[places])

    def _run(self, factor: Tensor) -> Tensor:
        weight = self.edges.edge_weight
        weight = factor.to(self.victim.model.dtype) if weight is None else (factor * weight).to(weight.dtype)
        return self.victim.output(self.edges._replace(edge_weight=weight))
