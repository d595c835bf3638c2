"""An attack that adds and cuts edges: gradients propose flips, and trials of whole flips decide."""

import math

import torch
from torch import Tensor

from graphadv.attacks.block import Block
from graphadv.attacks.credit import Credit
from graphadv.attacks.harm import Harm
from graphadv.attacks.moves import Moves
from graphadv.attacks.pairs import find, fitting
from graphadv.attacks.victim import Victim

_ROUNDS, _WORK = (12, 100), 12_000_000  # by default, as many rounds as make this many pairs and nodes
_WIDTH, _POOL = (8, 64), 100_000  # pairs of one kind for each row, and for all rows on a small graph
_PROBED = 4  # rows in a trial for each flip that is wanted
_BLIND = 3  # trials that stand in for one, if there is no gradient
_SLACK = 0.9  # a flip stays if it is worth this much of the last one that was made


def search(victim: Victim, budget: int) -> Tensor:
    """Make the flips that harm the metric most.

    A round draws pairs for the rows that can still be harmed, and ranks them by one gradient, or at random if the
    model has none to trust. It tries the best of each kind on many rows at once, tries the winners again, and keeps
    those that gain most. Half of the rounds spend the budget. Later ones take flips back that turn out to be worth
    less than a new one, and spend again. The most damaging graph on the way is the answer.
    """
    pairs = victim.pairs
    rounds = victim.options.get("rounds", min(max(_WORK // (len(pairs.keys) + pairs.nodes), _ROUNDS[0]), _ROUNDS[1]))
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"attack_options['rounds'] must be a whole number from 1, not {rounds!r}")
    if victim.ignores_edges:
        return pairs.ends_of(pairs.keys[:0])
    state = _Search(victim)
    best = state.harm.total(state.out), state.flips
    for done in range(1, rounds + 1):
        left = max(1 - done / math.ceil(rounds / 2), 0) ** 1.5  # rounds shrink, so that few rows end half turned
        if left < 0.15:
            state.take_back()
        if (count := math.ceil(budget * (1 - left)) - len(state.flips)) > 0:
            state.grow(count)
        if not (total := state.harm.total(state.out)) < best[0]:
            best = total, state.flips
    return pairs.ends_of(best[1])


class _Search:
    def __init__(self, victim: Victim) -> None:
        self.victim, self.pairs, self.harm = victim, victim.pairs, Harm(victim)
        self.moves, self.credit = Moves(victim, self.harm), Credit(victim, self.harm)
        self.flips, self.out, self.block = victim.pairs.keys[:0], victim.clean, Block(victim)

    def grow(self, count: int) -> None:
        """Make up to `count` more flips."""
        victim, push, room = self.victim, self.harm.push(self.out), self.pairs.room(self.flips)
        urgency = push.abs().sum(1)
        if victim.batch is None:
            urgency = urgency * (room[victim.scored] > 0) / (self.pairs.degree[victim.scored] + 2).sqrt()
        if not (targets := int((urgency > 0).sum())):
            return
        most, pool = math.ceil(4 * count / targets), max(_POOL, len(self.pairs.keys) // 8)  # `most` flips for a row
        width = max(min(pool // min(targets, 16 * count), _WIDTH[1]), _WIDTH[0], 4 * most)
        ceiling = max(4 * _POOL, 2 * pool)  # on the pairs of one kind, so that memory goes with the graph alone
        rows = _largest(urgency, max(min(max(8 * count, pool // width), ceiling // width), 1))
        kinds = [keys.sort(1).values for keys in self.moves.draw(rows, push, self.out, width)]
        drawn, tried = torch.cat(kinds, 1), []
        valid, promise = self._allowed(drawn, room), torch.zeros_like(drawn, dtype=push.dtype)
        self.block.hold(torch.cat([self.flips, new := drawn[valid]]))
        if self.block.weighs:
            slopes = self.block.slopes(self.flips, new, self.harm, push)
            promise[valid] = self.credit.predicted(new, slopes, self.out, push).to(push.dtype)
        for _ in range(1 if self.block.weighs else _BLIND):
            if not self.block.weighs:
                promise = (1 + torch.rand_like(promise)) * urgency[rows, None] * valid
            for keys, scores in zip(kinds, promise.split([keys.shape[1] for keys in kinds], 1), strict=True):
                at = _largest(scores.amax(1), max(_PROBED * count, 32))
                best = self.moves.matched(rows[at], keys[at], scores[at], most)
                at, best = at[best[:, 0] >= 0], best[best[:, 0] >= 0]
                if (apart := self.credit.apart(best[:, 0], urgency > 0)).any():
                    tried.append((best[apart], self._try(best[apart, 0])))
                    if keys is kinds[0]:
                        self.moves.learn(rows[at[apart]], push, best[apart, 0], tried[-1][1])
        if not tried:
            return
        keys, gain = map(torch.cat, zip(*tried, strict=True))
        if len(chosen := self._choose(keys, gain, count, urgency > 0)):
            self.flips = torch.cat([self.flips, chosen])
            self.out = self.block.output(self.flips)

    def take_back(self) -> None:
        """Try the graph without some of the flips, and drop those that are worth less than a new one would be."""
        if not len(self.flips):
            return
        flips = self.flips[torch.randperm(len(self.flips), device=self.flips.device)]
        tested = self.credit.apart(flips)
        tested[-(-len(flips) // 2) :] = False
        worth = self.credit.measured(flips[tested], self.block.output(flips[~tested]), self.out)
        if len(kept := flips[tested][worth >= self.credit.price]) < len(worth):
            self.flips = torch.cat([flips[~tested], kept])
            self.out = self.block.output(self.flips)

    def _allowed(self, keys: Tensor, room: Tensor) -> Tensor:
        source, target = self.pairs.ends_of(keys)
        valid = (source != target) & (room[source] > 0) & (room[target] > 0) & ~find(self.flips.sort().values, keys)[0]
        valid[:, 1:] &= keys[:, 1:] != keys[:, :-1]
        return valid

    def _try(self, keys: Tensor) -> Tensor:
        keys, at = keys.unique(return_inverse=True)
        return self.credit.measured(keys, self.out, self.block.output(torch.cat([self.flips, keys])))[at]

    def _choose(self, keys: Tensor, gain: Tensor, count: int, targets: Tensor) -> Tensor:
        """The best move of each row. One that leaves the row far from turning brings its like along."""
        keys, gain = _ranked(keys, gain)
        apart = self.credit.apart(keys[:, 0], targets)
        keys, gain = keys[apart], gain[apart]
        if len(keys) > count:  # some have won by what their neighbours did
            keys, gain = _ranked(keys[: 2 * count], self._try(keys[: 2 * count, 0]))
        wanted = keys >= 0
        if self.harm.turns:
            wanted[:, 1:] &= torch.arange(3, keys.shape[1] + 2, device=keys.device) * gain[:, None] <= 1
        keys, gain = keys[wanted], gain[:, None].expand_as(keys)[wanted]
        distinct, ids = keys.unique(return_inverse=True)
        new = fitting(ids[None], torch.ones_like(distinct)).nonzero()[:, 0]
        if len(new := new[self.pairs.within_limit(self.pairs.ends_of(keys[new]), self.flips)][:count]):
            self.credit.price = _SLACK * min(float(gain[new[-1]]), 1 if self.harm.turns else math.inf)
        return keys[new]


def _ranked(keys: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    gain, order = gain.sort(descending=True, stable=True)
    return keys[order[gain > 0]], gain[gain > 0]


def _largest(scores: Tensor, count: int) -> Tensor:
    """Up to `count` positive ones. Noise gives the others a turn."""
    scores = scores * (0.3 * torch.randn_like(scores)).exp()
    return scores.topk(min(count, int((scores > 0).sum()))).indices
