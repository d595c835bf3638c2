"""Attacks that never look at the model."""

import torch
from torch import Tensor

from graphadv.attacks.victim import Victim

_DRAWS = 64  # rounds of rejection sampling; only an almost complete graph needs more than two


def random_flips(victim: Victim, budget: int) -> Tensor:
    """Add `budget` edges between uniformly drawn nodes."""
    return _absent_pairs(victim, budget, None)


def dice_flips(victim: Victim, budget: int, labels: Tensor) -> Tensor:
    """DICE (Waniek et al., 2018): half the budget cuts edges within a class, the rest joins two."""
    first, second = labels[victim.ends_of(victim.keys)]
    within = victim.keys[(first == second) & (first >= 0)]
    cut = within[torch.randperm(len(within), device=within.device)[: budget // 2]]
    return torch.cat([cut, _absent_pairs(victim, budget - len(cut), labels)])


def _absent_pairs(victim: Victim, count: int, labels: Tensor | None) -> Tensor:
    device, found = victim.keys.device, victim.keys[:0]
    nodes = torch.arange(victim.nodes, device=device) if labels is None else (labels >= 0).nonzero()[:, 0]
    for _ in range(_DRAWS):
        if len(found) >= count:
            break
        ends = nodes[torch.randint(len(nodes), (2, 2 * count + 1024), device=device)]
        apart = ends if labels is None else labels[ends]
        keys = victim.keys_of(ends[:, apart[0] != apart[1]])
        found = torch.cat([found, keys[~victim.find(keys)[0]]]).unique()
    return found[torch.randperm(len(found), device=device)[:count]]
