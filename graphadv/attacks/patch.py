"""Trials of flips that recompute only the flips' ends, for built-in models whose layers sum over the edges."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.attacks.credit import Credit, Gains
from graphadv.attacks.victim import Victim
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.aggregate.hops import hop_by_hop
from graphadv_kernels.runtime.backends import sum_dtype, widened

_VALUES = 1 << 19  # in one layer, for the plans that are tried at once; so many stay in the cache
_ROUNDING = 1e-5  # of a degree: what is left of it once all of its edges are cut


def can_patch(victim: Victim) -> bool:
    return victim.model.built_in and not victim.model.rescales_edges and victim.batch is None


class Patch:
    """A pass over the whole graph keeps what goes into and comes out of each aggregation.

    A plan is then tried on copies of its nodes, which hear each other anew and their other neighbours as before.
    So it costs the same whatever the graph's size or the degrees, and plans do not disturb each other. What a
    flip does to those neighbours, and they do back, shows in the next whole pass.
    """

    rounds, pool = 40, 20_000  # on a small graph: the rounds, and the lures in each

    def __init__(self, victim: Victim, credit: Credit) -> None:
        self.victim, self.credit, self.pairs, self.clean = victim, credit, victim.pairs, victim.view.graph.adjacency
        self.dtype = sum_dtype(victim.model.dtype)
        self.settle(self.pairs.keys[:0])

    def settle(self, flips: Tensor) -> None:
        """Make these the flips. They are a small graph of signed weights, added to the clean one as it was sorted."""
        self.states: list[tuple[Tensor, Tensor]] = []
        graph, (before, after) = self._graph(self.pairs.ends_of(flips), self.pairs.nodes), self.weights(flips)
        change, degree = self._both_ways(after - before), self.clean.in_degree(self.dtype)
        self.flips, self.degree = flips, degree + Adjacency(graph, change).in_degree(self.dtype)
        self.degree *= self.degree > _ROUNDING * degree

        def finish(whole: Adjacency, x: Tensor, sums: Tensor, norm: str | None, self_loops: Any) -> Tensor:
            loops = whole.loops(self_loops, self.dtype)
            sums += Adjacency(graph, change, self.degree + (0 if loops is None else loops)).aggregate(x, norm)
            self.states.append((x, sums))
            return sums

        self.out = self._run(_Part(self.clean.graph, self.clean.weight, self.degree, finish), self.victim.view.encoded)

    def voices(self, target: Tensor) -> Tensor:
        """For each node, the output of `target` were the two linked."""
        nodes = torch.arange(self.pairs.nodes, device=target.device)
        stars = torch.stack([target.expand_as(nodes), nodes])
        voices, count = torch.empty_like(self.out), self._at_once(1)
        for part, into in zip(stars.split(count, 1), voices.split(count), strict=True):
            weight = self.degree.new_full((len(into), 1), self.pairs.new_weight / self.victim.unit)
            into.copy_(self.outputs(part, 0 * weight, weight)[: len(into)])
        return voices

    def ranked(self, rows: Tensor, kinds: list[Tensor], push: Tensor, wanted: float) -> Iterator[tuple[Tensor, Gains]]:
        """All the keys, and what `tried` says of each on its own."""
        keys = torch.cat(kinds, 1)
        valid, gains = keys >= 0, push.new_zeros(2, *keys.shape)
        gains[:, valid] = torch.stack(self.tried(rows[:, None].expand_as(keys)[valid], keys[valid][:, None]))
        yield keys, (gains[0], gains[1])

    def tried(self, rows: Tensor, plans: Tensor) -> Gains:
        found, count = [], self._at_once(plans.shape[1])
        for part in zip(*(each.split(count) for each in (rows, plans, *self.weights(plans))), strict=True):
            stars = self.credit.stars(*part[:2])
            found.append(torch.stack(self.credit.measured(stars, self.out, self.outputs(stars, *part[2:]))))
        own, side = torch.cat(found, 1)
        return own, side

    def outputs(self, stars: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """For each entry of `stars`, if the weights between each column's first node and its others change."""
        nodes, states = stars.flatten(), iter(self.states)
        copies = torch.arange(len(nodes), device=nodes.device).view(stars.shape)
        graph = self._graph(torch.stack([copies[1:], copies[:1].expand_as(copies[1:])]).flatten(1), len(nodes))
        graph = Graph.from_sorted(graph.incoming, graph.outgoing, self.clean.graph.missing_loops[nodes], graph.backend)
        before, after = (self._both_ways(weight.t().flatten()) for weight in (before, after))
        old = Adjacency(graph, before, degree := self.degree[nodes])
        gathered = lru_cache(1)(lambda state: state.index_select(0, nodes))  # one hop's sums are the next one's input

        def finish(new: Adjacency, x: Tensor, sums: Tensor, norm: str | None, self_loops: Any) -> Tensor:
            sent, summed = map(gathered, next(states))
            others = summed - old.aggregate(sent, norm, self_loops)
            if norm is None:
                return sums.add_(others)
            ratio = new.scale(norm, self_loops, self.dtype) / old.scale(norm, self_loops, self.dtype)
            return sums.addcmul_(others, ratio.nan_to_num(0, 0)[:, None].to(sums.dtype))

        changed = degree + Adjacency(graph, after - before).in_degree(self.dtype)
        part = _Part(graph, after, changed * (changed > _ROUNDING * degree), finish)
        return self._run(part, _rows(self.victim.view.encoded, nodes))

    def _at_once(self, flips: int) -> int:
        return _VALUES // (max(x.shape[1] for x, _ in self.states) * (1 + flips)) + 1

    def weights(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Before and after their flip, in the model's unit. Both are 0 for the key -1."""
        before, unit = self.pairs.weight_of(keys).to(self.dtype), self.victim.unit
        return before / unit, ((before == 0) & (keys >= 0)).to(self.dtype) * (self.pairs.new_weight / unit)

    def _graph(self, ends: Tensor, nodes: int) -> Graph:
        ends = torch.cat([ends, ends.flip(0)], 1) if self.pairs.symmetric else ends
        return Graph(ends, nodes, self.victim.model.backend)

    def _both_ways(self, weight: Tensor) -> Tensor:
        return weight.repeat(1 + self.pairs.symmetric)

    def _run(self, adjacency: Adjacency, encoded: Any) -> Tensor:
        model, view = self.victim.model, self.victim.view
        view = replace(view, graph=replace(view.graph, adjacency=adjacency), adjacency=adjacency, encoded=encoded)
        return widened(model.output(model.run(view)))


class _Part(Adjacency):
    """Some of the edges. `degree` counts all, and `finish` adds what the others give to an aggregation."""

    def __init__(self, graph: Graph, weight: Tensor | None, degree: Tensor, finish: Callable[..., Tensor]) -> None:
        super().__init__(graph, weight, degree)
        self.finish = finish

    def aggregate(self, x: Tensor, norm: str | None = None, self_loops: Any = False) -> Tensor:
        return self.finish(self, x, super().aggregate(x, norm, self_loops), norm, self_loops)

    def hops(self, x: Tensor, hop_weights: Tensor, norm: str | None, self_loops: bool) -> Tensor:
        return hop_by_hop(partial(self.aggregate, norm=norm, self_loops=self_loops), x, hop_weights)


def _rows(encoded: Any, nodes: Tensor) -> Any:
    """What a model has encoded, for these nodes. Each of its tensors but the parameters has a row for each node."""
    if isinstance(encoded, tuple):
        return getattr(encoded, "_make", tuple)(_rows(part, nodes) for part in encoded)
    has_rows = isinstance(encoded, Tensor) and not isinstance(encoded, nn.Parameter)
    return encoded.index_select(0, nodes) if has_rows else encoded
