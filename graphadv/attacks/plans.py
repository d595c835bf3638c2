"""For each row, the fewest flips that turn it, and what they are worth."""

from collections.abc import Iterable

import torch
from torch import Tensor

from graphadv.attacks.block import Block
from graphadv.attacks.credit import Gains
from graphadv.attacks.moves import Moves, largest
from graphadv.attacks.patch import Patch

_SPARE = 1.5  # times the flips that would turn a row if each did as much as the first
_UNFINISHED = 0.9  # a factor on the worth of a plan that does not turn its row
_HARD = 0.5  # the most that a plan's worth is raised by, if its row only just turns


def planned(
    trials: Patch | Block, moves: Moves, rows: Tensor, ranked: Iterable[tuple[Tensor, Gains]], push: Tensor,
    least: int, most: int,
) -> Tensor:  # fmt: skip
    """The keys of plans × up to `most` flips, filled up with -1. Those that gain most for each flip come first.

    Each set of `ranked` keys gives a row one plan. It keeps the one whose first flip does best in a trial, and then
    tries more and more of that plan until it turns. Among plans of one length, the rows that only just turn go first:
    they need the best lures, while an easy row can be had later, or may fall to another's flip.
    """
    harm, plans = trials.credit.harm, rows.new_full((len(rows), most), -1)
    best, own, side, ease = push.new_zeros(4, len(rows))
    for keys, promised in ranked:
        top, need = promised[0].amax(1), torch.full_like(rows, most)
        if harm.turns:
            need = torch.where(top > 1, 1, _SPARE / top.clamp(min=_SPARE / most)).ceil().long().clamp(max=most)
        order = torch.where((top > 1) & harm.turns, -1 / top, 1 / top.clamp(min=0)).argsort()
        found, scores = torch.empty_like(plans), _score(*promised, harm.turns) * (keys >= 0)
        found[order] = moves.matched(rows[order], keys[order], scores[order], need[order], most)
        gains = trials.tried(rows, found[:, :1])
        at = ((score := _score(*gains, harm.turns)) > best).nonzero()[:, 0]
        best[at], own[at], side[at], plans[at] = score[at], gains[0][at], gains[1][at], found[at]
        ease = ease.maximum(top).maximum(gains[0])

    size, whole, length = torch.ones_like(rows), (plans >= 0).sum(1), 1
    while len(at := (~((own > 1) & harm.turns) & (whole > length)).nonzero()[:, 0]):
        length = max(length + 1, length * 3 // 2)
        gains, longer = trials.tried(rows[at], plans[at, :length]), whole[at].clamp(max=length)
        if not harm.turns and length > least:  # the budget is spent without these, so they have to pay
            pays = (gains[0] + gains[1]) / longer > (own + side)[at] / size[at]
            at, longer, gains = at[pays], longer[pays], (gains[0][pays], gains[1][pays])
        own[at], side[at], size[at] = *gains, longer
    plans.masked_fill_(torch.arange(most, device=rows.device) >= size[:, None], -1)
    gain, factor = own, 1 / size
    if harm.turns:
        gain = torch.where(own > 1, 1, _UNFINISHED * own * size / (size + 1)) * harm.weight[rows]
        factor *= 1 + _HARD * (own > 1) / (ease * size).clamp(min=1)
    order = largest((gain + side) * factor, len(rows), noise=0.05)
    shared = plans[:, 0].where(side > gain / 4, -1)  # two plans must not count on the same turn
    return plans[order[trials.credit.apart(rows[order], shared[order])]]


def _score(own: Tensor, side: Tensor, turns: bool) -> Tensor:
    """Any flip that turns a row will do, so chance picks one, and spreads the rows over the lures."""
    return torch.where((own > 1) & turns, 2 + 2 * side + torch.rand_like(own) / 20, own + side)
