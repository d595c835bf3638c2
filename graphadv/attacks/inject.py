"""New nodes that link to the scored ones. No edge or feature of the graph itself is touched."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.attacks.harm import Harm
from graphadv.attacks.moves import Groups
from graphadv.attacks.victim import Change, Victim

_ROUNDS, _TRIALS = 6, 3
_DRAWS = 6  # donors for each trial, of which the one most like the new node's neighbours is tried


def inject(victim: Victim, budget: int) -> Change:
    """Add nodes with `budget` edges in all, each node with at most the graph's mean degree.

    A new node links to targets that should become the same thing. It copies the features of a real node, so they
    are valid whatever they encode: one that the model takes for a clear case of that, and that resembles the targets.
    """
    if fault := cannot_inject(victim):
        raise ValueError(f"'inject' {fault}")
    assert victim.x is not None
    pairs, harm, scored, x = victim.pairs, Harm(victim), victim.scored, victim.x
    donors, size = Groups.sure_of(harm.leanings(victim.alone)), max(round(float(pairs.degree.float().mean())), 1)
    ends, out, room = scored.new_empty(2, 0), victim.clean, pairs.room(pairs.keys[:0])
    for done in range(1, _ROUNDS + 1):
        push, count = harm.push(out), math.ceil(budget * done / _ROUNDS) - ends.shape[1]
        made = ends[1].bincount(minlength=pairs.nodes)
        urgency = push.abs().sum(1) / (pairs.degree + made + 2)[scored]
        rows, turn = _targets(urgency, (room - made)[scored], count)
        if not len(rows):
            continue
        goals = harm.goals(push[rows])
        group, order = (turn * (int(goals.max()) + 1) + goals).sort(stable=True)
        first = (torch.arange(len(group), device=group.device) - torch.searchsorted(group, group)) % size == 0
        rows, goals, owner = rows[order], goals[order][first], first.cumsum(0) - 1
        ends = torch.cat([ends, torch.stack([len(x) + owner, scored[rows]])], 1)
        edges, targets = pairs.edges.joined(pairs.new_pairs(ends)), _dense(victim.x, scored[rows])
        center = F.normalize(targets.new_zeros(len(goals), x.shape[1]).index_add_(0, owner, targets), dim=1)
        tried, gains = [], []
        for _ in range(_TRIALS):
            drawn = donors.draw(goals, _DRAWS)
            alike = torch.stack([(_dense(victim.x, each) * center).sum(1) for each in drawn.t()], 1)
            tried.append(drawn.gather(1, alike.argmax(1, keepdim=True))[:, 0])
            gain = harm.gain(out, victim.output(edges, _with_copies(x, tried[-1])))[rows]
            gains.append(gain.new_zeros(len(goals)).index_add_(0, owner, gain))
        x = _with_copies(x, torch.stack(tried).gather(0, torch.stack(gains).argmax(0, keepdim=True))[0])
        out = victim.output(edges, x) if done < _ROUNDS else out
    return Change(ends, x)


def cannot_inject(victim: Victim) -> str | None:
    if victim.batch is not None or victim.x is None:
        return "is for one graph whose nodes have features x"
    if not victim.model.built_in:
        try:
            victim.output(victim.edges, _with_copies(victim.x, victim.scored[:1]))
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            return f"adds nodes, and model cannot be called with more ({error})"
    return None


def _targets(urgency: Tensor, room: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The most urgent rows, and how often each has come up before. A row's k-th edge is 1 / k as urgent."""
    turns = torch.arange(math.ceil(2 * count / max(int((urgency > 0).sum()), 1)), device=room.device)
    each = (urgency[:, None] / (turns + 1) * (turns < room[:, None])).flatten()
    at = each.topk(min(count, int((each > 0).sum()))).indices
    return at // max(len(turns), 1), at % max(len(turns), 1)


def _dense(x: Tensor, nodes: Tensor) -> Tensor:
    """These nodes' features, of length 1."""
    return F.normalize(_listed(x).index_select(0, nodes).to_dense().float(), dim=1)


def _with_copies(x: Tensor, nodes: Tensor) -> Tensor:
    return torch.cat([x := _listed(x), x.index_select(0, nodes)])


def _listed(x: Tensor) -> Tensor:
    return x if x.layout == torch.strided else x.to_sparse_coo()
