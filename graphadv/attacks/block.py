"""Trials of flips on any model: whole passes over a graph that is sorted once for each round."""

from collections.abc import Iterator

import torch
from torch import Tensor

from graphadv.attacks.credit import Credit, Gains
from graphadv.attacks.moves import largest
from graphadv.attacks.pairs import find
from graphadv.attacks.victim import Victim, with_copies

_BLIND = 3  # trials that stand in for one, if there is no gradient
_PROBED = 4, 32  # rows in a trial: for each plan that is wanted, and at least


class Block:
    """The clean edges and some absent pairs. Flipping any of them only rewrites weights.

    A model whose gradient cannot be trusted may count an edge of weight 0, so it gets real edges instead.
    """

    rounds, pool = 60, 4_000  # on a small graph: the rounds, and the lures in each

    def __init__(self, victim: Victim, credit: Credit) -> None:
        self.victim, self.credit, self.pairs, self.weighs = victim, credit, victim.pairs, victim.gradient_fault is None
        self.flips, self.out = victim.pairs.keys[:0], victim.clean

    def settle(self, flips: Tensor) -> None:
        """Make these the flips."""
        self.edges = self.pairs.edges  # which frees the last block's
        self.flips, self.out = flips, self.victim.output(self.pairs.flipped(flips))

    def voices(self, target: Tensor) -> Tensor:
        """For each node, the output of a new node like `target` that hears it alone, or else its own."""
        victim, nodes = self.victim, torch.arange(self.pairs.nodes, device=target.device)
        if victim.cannot_grow:
            return self.out + victim.alone
        edges = self.pairs.flipped(self.flips).joined(self.pairs.new(torch.stack([nodes, nodes + len(nodes)])))
        return victim.output(edges, with_copies(victim.x, target.expand_as(nodes)))[len(nodes) :]

    def ranked(self, rows: Tensor, kinds: list[Tensor], push: Tensor, wanted: float) -> Iterator[tuple[Tensor, Gains]]:
        """Each kind's keys for the most promising rows, and a guess at their gains: by the gradient, or at random."""
        if self.weighs:
            widths = [keys.shape[1] for keys in kinds]
            guesses = self._predicted(rows, torch.cat(kinds, 1), push).split(widths, 2)
        else:
            kinds, urgency = kinds * _BLIND, push[rows].abs().sum(1, keepdim=True)
            chances = ((1 + push.new_empty(keys.shape).uniform_()) * urgency / urgency.max() / 8 for keys in kinds)
            guesses = (torch.stack([chance, 0 * chance]) for chance in chances)
        for keys, guess in zip(kinds, guesses, strict=True):
            at = largest((guess.sum(0) * (keys >= 0)).amax(1), max(int(_PROBED[0] * wanted), _PROBED[1]))
            yield torch.full_like(keys, -1).index_copy_(0, at, keys[at]), (guess[0], guess[1])

    def tried(self, rows: Tensor, plans: Tensor) -> Gains:
        """From one pass with all plans whose first flips are apart. The others gain nothing."""
        gains, at = self.out.new_zeros(2, len(rows)), (plans[:, 0] >= 0).nonzero()[:, 0]
        at = at[torch.randperm(len(at), device=at.device)]
        if len(at := at[self.credit.apart(rows[at], plans[at, 0])]):
            stars, keys = self.credit.stars(rows[at], plans[at]), plans[at]
            out = self.output(torch.cat([self.flips, keys[keys >= 0].unique()]))
            gains[:, at] = torch.stack(self.credit.measured(stars, self.out, out[stars.flatten()]))
        return gains[0], gains[1]

    def hold(self, keys: Tensor) -> None:
        """From now on, any of these keys may be flipped."""
        pairs = self.pairs
        self.absent = keys[~pairs.has(keys)].unique()
        edges = pairs.added(self.absent)
        self.edges = self.victim.sorted(edges, pairs.nodes)
        self.forward = (edges.edge_index[0] < edges.edge_index[1]) | (not pairs.symmetric)
        present = len(pairs.keys) + 1  # the last stands for the self-loops
        places = torch.arange(present + len(self.absent), dtype=torch.int32, device=keys.device)
        self.of_edge = torch.cat([pairs.of_edge, places[present:].repeat(1 + pairs.symmetric)])
        self.clean = (places < present).to(self.out.dtype)

    def output(self, flips: Tensor) -> Tensor:
        if not self.weighs:
            return self.victim.output(self.pairs.flipped(flips))
        return self._run(self._presence(flips).index_select(0, self.of_edge))

    def _predicted(self, rows: Tensor, keys: Tensor, push: Tensor) -> Tensor:
        """Both gains of each key, by one gradient. A row's own stays below 1, as only a trial shows that it turns."""
        credit, harm, valid = self.credit, self.credit.harm, keys >= 0
        self.hold(torch.cat([self.flips, new := keys[valid]]))
        slopes, stars = self._slopes(new, push), credit.stars(rows[:, None].expand_as(keys)[valid], new[:, None])
        if self.victim.batch is not None:
            slopes = slopes.sum(0, keepdim=True)
        else:
            degree = self.pairs.degree[stars] + 1
            slopes = torch.where(stars[0] == self.pairs.ends_of(new)[0], slopes, slopes.flip(0))
            slopes *= torch.where(self.pairs.has(new), 1, degree / (degree + 1))  # a mean saturates
        if harm.turns:
            slack = credit.on_all(harm.slack(self.out, push))[stars]
            slopes = torch.where(slack > 0, slopes / slack, 0)
            slopes[0] /= 1 + slopes[0].abs()
        gains = push.new_zeros(2, *keys.shape)
        gains[:, valid] = torch.stack(credit.shares(stars, slopes)).to(gains.dtype)
        return gains

    def _slopes(self, keys: Tensor, push: Tensor) -> Tensor:
        """How far flipping each of `keys` as well would move the output along `push`.

        The answer is 2 × keys: through the edge into a pair's first node, and through that into its second.
        """
        presence = self._presence(self.flips)
        with torch.enable_grad():
            factor = presence.index_select(0, self.of_edge).requires_grad_()
            grad = torch.autograd.grad(self.credit.harm.along(self._run(factor), push), factor)[0]
        slopes = presence.new_zeros(2 * len(presence)).index_add_(0, 2 * self.of_edge + self.forward, grad.nan_to_num())
        places = self._places(keys)
        return slopes.view(-1, 2)[places].t() * (1 - 2 * presence[places])

    def _places(self, keys: Tensor) -> Tensor:
        known, at = find(self.pairs.keys, keys)
        return torch.where(known, at, len(self.pairs.keys) + 1 + find(self.absent, keys)[1])

    def _presence(self, flips: Tensor) -> Tensor:
        places = self._places(flips)
        return self.clean.index_copy(0, places, 1 - self.clean[places])

    def _run(self, factor: Tensor) -> Tensor:
        weight = self.edges.edge_weight
        weight = factor.to(self.victim.model.dtype) if weight is None else (factor * weight).to(weight.dtype)
        return self.victim.output(self.edges._replace(edge_weight=weight))
