"""An attack on the features: a few entries of each scored node are set to other values of their columns."""

import torch
from torch import Tensor

from graphadv.attacks.victim import Change, Victim


def features(victim: Victim, edits: int) -> Change:
    """In each of `edits` rounds, each scored node has one entry moved to its column's least or greatest value.

    It is the one that the gradient says will hurt most. In a bag of words, that adds or removes a word.
    """
    model, scored, x = victim.model, victim.scored, victim.x
    if x is None or victim.batch is not None or not (x.is_floating_point() or model.built_in):
        raise ValueError("attack 'features' needs one graph whose features x are numbers, not ids or categories")
    x = x.detach().to_dense().to(model.dtype, copy=True)
    low, high = x.amin(0), x.amax(0)
    for _ in range(edits):
        with torch.enable_grad():
            harm = _harm(victim, victim.output(victim.edges, leaf := x.detach().requires_grad_())[scored])
            grad = torch.autograd.grad(harm, leaf, allow_unused=True)[0] if harm.requires_grad else None
        if grad is None:
            raise ValueError("no gradient reaches x through model, so it would look robust to attack 'features'")
        grad, now = grad[scored], x[scored]
        goal = torch.where(grad > 0, high, low)
        gain, column = (grad * (goal - now)).max(1, keepdim=True)
        x[scored] = now.scatter(1, column, torch.where(gain > 0, goal.gather(1, column), now.gather(1, column)))
    return Change(x=x)


def _harm(victim: Victim, out: Tensor) -> Tensor:
    """Margins, whose gradient does not vanish where the model is sure; for other labels, the task's loss."""
    y = victim.y[victim.scored]
    if y.is_floating_point():
        return victim.task.loss(out, y)
    logits = victim.task.logits(out)
    return (logits.scatter(1, y[:, None], -torch.inf).amax(1) - logits.gather(1, y[:, None])[:, 0]).sum()
