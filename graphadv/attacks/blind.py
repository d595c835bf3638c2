"""Attacks that never look at the model."""

import torch
from torch import Tensor

from graphadv.attacks.pairs import Pairs
from graphadv.attacks.victim import Victim

_DRAWS = 64  # rounds of rejection sampling; only an almost complete graph needs more than two


def random(victim: Victim, budget: int) -> Tensor:
    """Add `budget` edges between uniformly drawn nodes, each within one graph."""
    return victim.pairs.ends_of(_absent_pairs(victim.pairs, budget, None, victim.batch))


def dice(victim: Victim, budget: int) -> Tensor:
    """DICE (Waniek et al., 2018): half the budget cuts edges within a class, the rest joins two."""
    pairs, labels = victim.pairs, victim.classes
    first, second = labels[pairs.ends_of(pairs.keys)]
    within = pairs.keys[(first == second) & (first >= 0)]
    cut = within[torch.randperm(len(within), device=within.device)[: budget // 2]]
    return pairs.ends_of(torch.cat([cut, _absent_pairs(pairs, budget - len(cut), labels)]))


def member(batch: Tensor, graphs: Tensor) -> Tensor:
    """A random node of each of these graphs."""
    start, stop = (torch.searchsorted(batch, graphs.contiguous(), right=right) for right in (False, True))
    return start + torch.randint_like(start, 1 << 62) % (stop - start)


def _absent_pairs(pairs: Pairs, count: int, labels: Tensor | None, batch: Tensor | None = None) -> Tensor:
    device, found = pairs.keys.device, pairs.keys[:0]
    nodes = torch.arange(pairs.nodes, device=device) if labels is None else (labels >= 0).nonzero()[:, 0]
    for _ in range(_DRAWS):
        if len(found) >= count:
            break
        ends = nodes[torch.randint(len(nodes), (2, 2 * count + 1024), device=device)]
        if batch is not None:
            ends[1] = member(batch, batch[ends[0]])
        apart = ends if labels is None else labels[ends]
        keys = pairs.keys_of(ends[:, apart[0] != apart[1]])
        found = torch.cat([found, keys[~pairs.has(keys)]]).unique()
    return found[torch.randperm(len(found), device=device)[:count]]
