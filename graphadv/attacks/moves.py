"""The flips that the search considers for each scored row."""

import torch
from torch import Tensor

from graphadv.attacks.blind import member
from graphadv.attacks.harm import Harm, margins
from graphadv.attacks.pairs import fitting
from graphadv.attacks.victim import Victim

_SURE = 4  # a draw's rank in its group is a uniform fraction to this power


class Groups:
    """Nodes by group, from which the strongest are drawn most often."""

    def __init__(self, nodes: Tensor, group: Tensor, strength: Tensor) -> None:
        order = strength.argsort(descending=True)
        self.group, by_group = group[order].sort(stable=True)
        self.nodes = nodes[order[by_group]]

    @classmethod
    def sure_of(cls, out: Tensor, factor: Tensor | float = 1) -> "Groups":
        """The nodes by their largest output, and by its lead."""
        top = out.argmax(1)
        return cls(torch.arange(len(out), device=out.device), top, margins(out, top) * factor)

    def draw(self, groups: Tensor, count: int, power: float = _SURE) -> Tensor:
        """`count` members of each of these groups. An empty group gives some other node."""
        start, stop = (torch.searchsorted(self.group, groups.contiguous(), right=end)[:, None] for end in (False, True))
        rank = (torch.rand(len(groups), count, device=groups.device) ** power * (stop - start)).long()
        return self.nodes[(start + rank).clamp(max=len(self.nodes) - 1)]


class Moves:
    """Draws pairs of several kinds, so that each kind can have a trial of its own.

    For a node: edges to clear cases of what it should become; edges to other targets, which both ends pay
    for; and cuts of its own edges. For a graph: pairs of its nodes, and cuts.
    """

    def __init__(self, victim: Victim, harm: Harm) -> None:
        self.victim, self.harm, self.pairs = victim, harm, victim.pairs
        self.incoming = victim.view.graph.adjacency.graph.incoming
        if victim.batch is None:  # a lure speaks through its own features, and through its neighbourhood
            clean, self.alone = harm.leanings(victim.clean), harm.leanings(victim.alone)
            both = clean / clean.std().clamp(min=1e-30) + self.alone / self.alone.std().clamp(min=1e-30)
            self.loudness = (self.pairs.degree + 2).rsqrt()
            self.lures = [Groups.sure_of(clean), *(Groups.sure_of(each, self.loudness) for each in (self.alone, both))]
        self.proven: list[Groups] = []

    def draw(self, rows: Tensor, push: Tensor, out: Tensor, count: int) -> list[Tensor]:
        """For each kind, the keys of rows × up to `count` pairs. They may repeat, or be self-loops."""
        if (batch := self.victim.batch) is not None:
            first, second = (member(batch, rows[:, None].expand(-1, count)) for _ in range(2))
            return [self._keys(first, second), self._keys(self._neighbours(second), second)]
        nodes, goals = self.victim.scored[rows], self.harm.goals(push[rows])
        sources, column = self.lures + self.proven, nodes[:, None]
        kinds = [torch.cat([groups.draw(goals, -(-count // len(sources))) for groups in sources], 1)]
        if self.pairs.symmetric:
            leanings = self.harm.leanings(out)[nodes]
            own, width = leanings.argmax(1), leanings.shape[1]
            strength = margins(self.alone[nodes], own) * self.loudness[nodes] * push[rows].abs().amax(1)
            mutual = Groups(nodes, own * width + goals, strength).draw(goals * width + own, -(-count // 2), 1.5)
            kinds.append(torch.cat([mutual, Groups(nodes, own, strength).draw(goals, count // 2, 1.5)], 1))
        kinds.append(self._neighbours(column.expand(-1, -(-count // 2))))
        return [self._keys(partners, column.expand_as(partners)) for partners in kinds]

    def matched(self, rows: Tensor, keys: Tensor, scores: Tensor, most: int) -> Tensor:
        """Each row's `most` best keys, or -1. Left to themselves, all would pick one lure, and so water it down."""
        best, taken = keys.new_full((len(rows), most), -1), torch.zeros_like(rows)
        partners, room = self._partners(rows[:, None], keys), 1 + self.pairs.degree // 4
        scores = scores * (scores > 0.4 * scores.amax(1, keepdim=True))
        for _ in range(most + 4):
            score, column = (scores * (room[partners] > 0)).max(1)
            if not len(at := ((score > 0) & (taken < most)).nonzero()[:, 0]):
                break
            at = at[fitting(partners[at, column[at]][None], room)]
            best[at, taken[at]], scores[at, column[at]] = keys[at, column[at]], 0
            room.index_add_(0, partners[at, column[at]], -torch.ones_like(at))
            taken[at] += 1
        return best

    def learn(self, rows: Tensor, push: Tensor, keys: Tensor, merit: Tensor) -> None:
        """The lures that served these rows best are offered to others with the same goal."""
        if self.victim.batch is None:
            self.proven = [Groups(self._partners(rows, keys), self.harm.goals(push[rows]), merit)]

    def _partners(self, rows: Tensor, keys: Tensor) -> Tensor:
        ends = self.pairs.ends_of(keys)
        return ends.sum(0) - self.victim.scored[rows] if self.victim.batch is None else ends[0]

    def _neighbours(self, nodes: Tensor) -> Tensor:
        """A random one of each node's, or else itself."""
        ptr, col = self.incoming[:2]
        start, size = ptr[nodes], ptr[nodes + 1] - ptr[nodes]
        slots = start + torch.randint_like(nodes, 1 << 62) % size.clamp(min=1)
        return torch.where(size > 0, col[slots.clamp(max=len(col) - 1)], nodes) if len(col) else nodes

    def _keys(self, sources: Tensor, targets: Tensor) -> Tensor:
        return self.pairs.keys_of(torch.stack([sources, targets]))
