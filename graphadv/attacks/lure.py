"""An attack that asks the model for outputs alone, so no poor gradient can mislead it."""

import math

import torch
from torch import Tensor

from graphadv.attacks.harm import margins
from graphadv.attacks.moves import Groups
from graphadv.attacks.victim import Victim

_ROUNDS, _TRIALS = 25, 4
_PROBED = 8  # nodes for each flip of a round, at least


def lure(victim: Victim, budget: int) -> Tensor:
    """Link the scored nodes to sure members of a rival class, those first that the fewest edges will turn.

    Each round tries a few lures on many nodes at once, and keeps the edges that close most of a margin.
    """
    pairs, scored = victim.pairs, victim.scored
    flips, y = pairs.keys[:0], victim.classes[scored]
    for done in range(1, _ROUNDS + 1):
        # Rounds shrink, so that little is left on nodes that are half turned.
        if not (count := math.ceil(budget * (1 - (1 - done / _ROUNDS) ** 2)) - len(flips)):
            continue
        out = victim.logits(pairs.added(flips))
        margin, lures = margins(out[scored], y), Groups.sure_of(out)
        at = (margin >= 0).nonzero()[:, 0]
        at = at[margin[at].argsort()[: max(_PROBED * count, pairs.nodes // 10)]]
        if not len(at):
            break
        nodes, rivals = scored[at], out[scored[at]].scatter(1, y[at, None], -torch.inf).argsort(1, descending=True)
        keys, gains = [], []
        for trial in range(_TRIALS):
            second = trial == _TRIALS - 1 and out.shape[1] > 2
            ends = torch.stack([lures.draw(rivals[:, int(second)], 1)[:, 0], nodes])
            keys.append(pairs.keys_of(ends))
            new = (ends[0] != ends[1]) & ~pairs.has(keys[-1]) & ~torch.isin(keys[-1], flips)
            left = margins(victim.logits(pairs.added(torch.cat([flips, keys[-1][new].unique()])))[nodes], y[at])
            gains.append((1 - left / margin[at]).nan_to_num() * new)
        gain, best = torch.stack(gains).max(0)
        chosen = gain.argsort(descending=True)[: min(count, int((gain > 0).sum()))]
        flips = torch.cat([flips, torch.stack(keys)[best[chosen], chosen].unique()])
    return pairs.ends_of(flips)
