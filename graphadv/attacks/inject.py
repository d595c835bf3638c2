"""New nodes that link to the scored ones. No edge or feature of the graph itself is touched."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.attacks.harm import Harm
from graphadv.attacks.moves import Groups
from graphadv.attacks.victim import Change, Victim, listed, with_copies

_ROUNDS, _TRIALS = 6, 3
_GROWTH = 3  # a row gains at most this many times its edges in a round, or the last rows left would get them all
_DRAWS = 6  # donors for each trial, of which the one most like the new node's neighbours is tried


def inject(victim: Victim, budget: int) -> Change:
    """Add nodes with `budget` edges in all, each node with at most the graph's mean degree.

    A new node links to targets that should become the same thing. It copies the features of a real node, so they
    are valid whatever they encode: one that the model takes for a clear case of that, and that resembles the targets.
    """
    if fault := victim.cannot_grow:
        raise ValueError(f"'inject' {fault}")
    assert victim.x is not None
    pairs, harm, scored, x = victim.pairs, Harm(victim), victim.scored, victim.x
    donors, size = Groups.sure_of(harm.leanings(victim.alone)), max(round(float(pairs.degree.float().mean())), 1)
    ends, copied, out, room = scored.new_empty(2, 0), scored[:0], victim.clean, pairs.room(pairs.keys[:0])
    for done in range(1, _ROUNDS + 1):
        push, count = harm.push(out), math.ceil(budget * done / _ROUNDS) - ends.shape[1]
        made = ends[1].bincount(minlength=pairs.nodes)
        degree = (pairs.degree + made + 2)[scored]
        rows, turn = _targets(push.abs().sum(1) / degree, (room - made)[scored].minimum(_GROWTH * degree), count)
        if not len(rows):
            continue
        goals = harm.goals(push[rows])
        group, order = (turn * (int(goals.max()) + 1) + goals).sort(stable=True)
        first = (torch.arange(len(group), device=group.device) - torch.searchsorted(group, group)) % size == 0
        rows, goals, owner = rows[order], goals[order][first], first.cumsum(0) - 1
        ends = torch.cat([ends, torch.stack([len(x) + len(copied) + owner, scored[rows]])], 1)
        tried = _alike(x, donors.draw(goals, _TRIALS * _DRAWS).view(-1, _TRIALS, _DRAWS), scored[rows], owner)
        edges, gains = victim.sorted(pairs.edges.joined(pairs.new_pairs(ends)), len(x) + len(copied) + len(goals)), []
        for each in tried.t():
            gain = harm.gain(out, victim.output(edges, with_copies(x, torch.cat([copied, each]))))[rows]
            gains.append(gain.new_zeros(len(goals)).index_add_(0, owner, gain))
        copied = torch.cat([copied, tried.gather(1, torch.stack(gains, 1).argmax(1, keepdim=True))[:, 0]])
        out = victim.output(edges, with_copies(x, copied)) if done < _ROUNDS else out
        del edges
    return Change(ends, with_copies(x, copied) if len(copied) else None)


def _alike(x: Tensor, drawn: Tensor, targets: Tensor, owner: Tensor) -> Tensor:
    """For each new node and trial, the one of `drawn` whose features are most like those of its targets."""
    features = _dense(x, targets)
    center = features.new_zeros(len(drawn), x.shape[1]).index_add_(0, owner, features)
    alike = torch.stack([(_dense(x, each) * center).sum(1) for each in drawn.flatten(1).t()], 1).view(drawn.shape)
    return drawn.gather(2, alike.argmax(2, keepdim=True))[..., 0]


def _targets(urgency: Tensor, room: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The most urgent rows, and how often each has come up before. A row's k-th edge is 1 / k as urgent."""
    rows = (urgency > 0).nonzero()[:, 0]
    turns = torch.arange(math.ceil(2 * count / len(rows)) if len(rows) else 0, device=room.device)
    each = (urgency[rows, None] / (turns + 1) * (turns < room[rows, None])).flatten()
    at = each.topk(min(count, int((each > 0).sum()))).indices
    return rows[at // max(len(turns), 1)], at % max(len(turns), 1)


def _dense(x: Tensor, nodes: Tensor) -> Tensor:
    """These nodes' features, of length 1."""
    return F.normalize(listed(x).index_select(0, nodes).to_dense().float(), dim=1)
