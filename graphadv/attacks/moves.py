"""The flips that the search considers for each scored row."""

import torch
from torch import Tensor

from graphadv.attacks.blind import member
from graphadv.attacks.harm import Harm, margins
from graphadv.attacks.pairs import find, fitting
from graphadv.attacks.victim import Victim

_MATCHES = 6  # turns in which rows choose their partners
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
        self.incoming, self.loudness = victim.view.graph.adjacency.graph.incoming, (self.pairs.degree + 2).rsqrt()
        self.lures: list[Groups] = []

    def hear(self, voices: Tensor) -> None:
        """Rank the nodes as lures, by the output that each would give one and the same target."""
        voices = self.harm.leanings(voices)
        strength, top = (voices := voices - voices.mean(0)).max(1)
        nodes = torch.arange(len(voices), device=voices.device)
        self.lures = [Groups(nodes, top, strength - voices.mean(1)), Groups.sure_of(voices)]

    def draw(self, rows: Tensor, push: Tensor, out: Tensor, made: Tensor, count: int, most: int) -> list[Tensor]:
        """For each kind, the keys of rows × about `count` pairs that may be flipped after those in `made`, or -1.

        There are enough for plans of `most` flips.
        """
        many = max(count, 3 * most // 2)
        if (batch := self.victim.batch) is not None:
            first, second = (member(batch, rows[:, None].expand(-1, many)) for _ in range(2))
            return [self._allowed(partners, second, made) for partners in (first, self._neighbours(second))]
        harm, nodes, push = self.harm, self.victim.scored[rows], push[rows]
        sources, column, goals, few = self.lures, nodes[:, None], harm.goals(push), -(-count // 4)
        aims = [goals, *(harm.goals(harm.of(rows).push(out[nodes])) for _ in sources[1:])]  # each draws a rival anew
        lures = [groups.draw(aim, -(-many // len(sources))) for groups, aim in zip(sources, aims, strict=True)]
        kinds = [torch.cat(lures, 1), self._neighbours(column.expand(-1, -(-many // 4)))]
        if self.pairs.symmetric:
            leanings, ease = harm.leanings(out[nodes]), self.loudness[nodes] * push.abs().amax(1)
            own, width = leanings.argmax(1), leanings.shape[1]
            strength = margins(harm.leanings(self.victim.alone[nodes]), own) * ease
            mutual = Groups(nodes, own * width + goals, strength).draw(goals * width + own, few, 1.5)
            easy = Groups(nodes, 0 * own, ease).draw(0 * own, max(count - 8, 0), 2)
            kinds.append(torch.cat([mutual, Groups(nodes, own, strength).draw(goals, few, 1.5), easy], 1))
        return [self._allowed(partners, column, made) for partners in kinds]

    def matched(self, rows: Tensor, keys: Tensor, scores: Tensor, need: Tensor, most: int) -> Tensor:
        """The `need` best keys of each row, then -1. Left to themselves, all would pick one lure and water it down."""
        scores, order = scores.sort(dim=1, descending=True)
        keys, room, taken = keys.gather(1, order), 1 + self.pairs.degree // 4, torch.zeros_like(scores).bool()
        partners = self._partners(rows[:, None], keys) * (scores > 0)
        for _ in range(_MATCHES):
            free = (scores > 0) & ~taken & (room[partners] > 0)
            row, column = (free & (free.cumsum(1) <= (need - taken.sum(1))[:, None])).nonzero().t()
            if not len(row):
                break
            fits = fitting(partners[row, column][None], room)
            taken[row[fits], column[fits]] = True
            room -= partners[row[fits], column[fits]].bincount(minlength=len(room))
        row, column = taken.nonzero().t()
        place = taken.cumsum(1)[row, column] - 1
        return keys.new_full((len(rows), most), -1).index_put_((row, place), keys[row, column])

    def _partners(self, rows: Tensor, keys: Tensor) -> Tensor:
        ends = self.pairs.ends_of(keys)
        return ends.sum(0) - self.victim.scored[rows] if self.victim.batch is None else ends[0]

    def _neighbours(self, nodes: Tensor) -> Tensor:
        """A random one of each node's, or else itself."""
        ptr, col = self.incoming[:2]
        start, size = ptr[nodes], ptr[nodes + 1] - ptr[nodes]
        slots = start + torch.randint_like(nodes, 1 << 62) % size.clamp(min=1)
        return torch.where(size > 0, col[slots.clamp(max=len(col) - 1)], nodes) if len(col) else nodes

    def _allowed(self, sources: Tensor, targets: Tensor, made: Tensor) -> Tensor:
        """The pairs' keys, with -1 for self-loops, repeats, those that are flipped, and those beyond a limit."""
        room, ends = self.pairs.room(made) > 0, torch.stack([sources, targets.expand_as(sources)])
        keys = self.pairs.keys_of(ends).where((sources != targets) & room[sources] & room[targets], -1).sort(1).values
        keys[:, 1:] = keys[:, 1:].where(keys[:, 1:] != keys[:, :-1], -1)
        return keys.masked_fill_(find(made.sort().values, keys)[0], -1)


def largest(scores: Tensor, count: int, noise: float = 0.3) -> Tensor:
    """The positions of up to `count` positive scores, the largest first. Noise gives the others a turn."""
    scores = scores * (noise * torch.randn_like(scores)).exp()
    return scores.topk(min(count, int((scores > 0).sum()))).indices
