"""An attack that adds and cuts edges: each row gets a plan of flips, and the cheapest plans are carried out."""

import math

import torch
from torch import Tensor

from graphadv.attacks.block import Block
from graphadv.attacks.credit import Credit
from graphadv.attacks.harm import Harm
from graphadv.attacks.moves import Moves, largest
from graphadv.attacks.pairs import fitting
from graphadv.attacks.patch import Patch, can_patch
from graphadv.attacks.plans import planned
from graphadv.attacks.victim import Victim

_ROUNDS, _WORK = 12, 12_000_000  # by default at least so many rounds, and as many as make this many pairs and nodes
_ROWS, _WIDTH = 512, 8  # the fewest rows in a round, and lures for a row
_OPENING = 4  # times as many in the first round, while all pairs of targets are still to be had
_PLANNED = 3  # rows for each plan that is wanted
_SHARE = 4  # a round plans at least one in so many rows, as the most urgent are soon those that resist
_LONGEST = 4  # flips in a plan, unless the budget calls for more
_GROWTH = 3  # but at most this many times the edges that its rows have, or the last rows left would get them all
_REDONE = 0.03  # the chance that a row is planned again, for each of its first three flips


def search(victim: Victim, budget: int) -> Tensor:
    """Make the flips that harm the metric most.

    A round draws pairs for the rows that can still be harmed, makes a plan for each row, and carries out those that
    gain most for each flip. The first rounds spend the budget. Later ones take the best graph so far, undo some of
    its plans, and spend again.
    """
    pairs, kind = victim.pairs, Patch if can_patch(victim) else Block
    rounds = victim.options.get("rounds", min(max(_WORK // (len(pairs.keys) + pairs.nodes), _ROUNDS), kind.rounds))
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"attack_options['rounds'] must be a whole number from 1, not {rounds!r}")
    if victim.ignores_edges:
        return pairs.ends_of(pairs.keys[:0])
    harm = Harm(victim)
    trials, moves = kind(victim, Credit(victim, harm)), Moves(victim, harm)
    best, spending, size = (harm.total(trials.out), trials.flips), max(min(rounds, _ROUNDS), rounds // 3), 1.0
    for done in range(1, rounds + 1):
        if done > spending and len(trials.flips) == budget:
            _take_back(trials, best[1])
        left = max(1 - done / spending, 0) ** 2  # rounds shrink, so that few rows end half turned
        if (count := math.ceil(budget * (1 - left)) - len(trials.flips)) > 0:
            plans = _plans(trials, moves, count, size, kind.pool * (_OPENING if done == 1 else 1))
            distinct, ids = (keys := plans[plans >= 0]).unique(return_inverse=True)
            keys = keys[fitting(ids[None], torch.ones_like(distinct))]
            if len(keys := keys[pairs.within_limit(pairs.ends_of(keys), trials.flips)][:count]):
                trials.settle(torch.cat([trials.flips, keys]))
                size = len(ids) / len(plans)
        if not (total := harm.total(trials.out)) < best[0]:
            best = total, trials.flips
    return pairs.ends_of(best[1])


def _plans(trials: Patch | Block, moves: Moves, count: int, size: float, pool: int) -> Tensor:
    """More than enough plans for `count` flips if each has about `size`, the best first."""
    victim, pairs, credit = trials.victim, trials.pairs, trials.credit
    push = credit.harm.push(trials.out)
    urgency = push.abs().sum(1)
    if victim.batch is None:
        urgency *= (pairs.room(trials.flips)[victim.scored] > 0) / (pairs.degree[victim.scored] + 2).sqrt()
    credit.targets = urgency > 0
    if not len(rows := largest(urgency, max(int(_PLANNED * count / size), len(urgency) // _SHARE, _ROWS))):
        return rows[:, None]
    degree = pairs.nodes / len(urgency)
    if victim.batch is None:
        degrees = pairs.degree[targets := victim.scored[rows]]
        degree = float(degrees.float().mean())
        moves.hear(trials.voices(targets[degrees.argmin()]))
    least = min(math.ceil(2 * count / len(rows)), int(_GROWTH * (degree + 2 + len(trials.flips) / len(urgency))))
    most, width = max(least, _LONGEST), min(max(pool // len(rows), _WIDTH), pairs.nodes)
    kinds = moves.draw(rows, push, trials.out, trials.flips, width, most)
    return planned(trials, moves, rows, trials.ranked(rows, kinds, push, count / size), push, least, most)


def _take_back(trials: Patch | Block, flips: Tensor) -> None:
    """Start from `flips`, without those that did least, and without all flips of some random rows."""
    if flips is not trials.flips:
        trials.settle(flips)
    credit, owners = trials.credit, trials.credit.owners(flips)
    touched = owners.flatten().bincount(minlength=len(trials.out))
    chance = _REDONE * touched.clamp(max=3) * (credit.row_of >= 0)
    undone = (torch.rand_like(chance) < chance)[owners].any(0)
    progress = credit.on_all(credit.harm.progress(trials.victim.clean, trials.out))
    if credit.harm.turns:
        undone |= ~(progress > 1)[owners].any(0)
    else:
        undone[(progress / touched)[owners].sum(0).argsort()[: len(flips) // 8]] = True
    trials.settle(flips[~undone])
