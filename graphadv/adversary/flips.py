"""A discrete perturbation: edges are flipped within a budget, chosen through a Gumbel-softmax."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graphadv.batch import GraphBatch, View
from graphadv.settings import AdversarySettings
from graphadv_kernels import Adjacency
from graphadv_kernels.candidates import with_candidates
from graphadv_kernels.runtime.noise import pair_bits, signed_unit

_TEMPERATURE = 1.0
_STEP = 3.0  # in logits, for a gradient of typical size


class Flips:
    """Each edge and candidate has a logit, plus logistic noise: the two-way Gumbel-softmax.

    The logits are measured from the one at the budget's rank. While they are being learned, a
    weight is flipped by their sigmoid. Afterwards those above that rank flip, and no others.
    """

    def __init__(self, given: GraphBatch, settings: AdversarySettings, key: int) -> None:
        assert given.coalesced is not None
        self.base = graph, clean, symmetric = with_candidates(
            given.coalesced.base, settings.candidates, key, given.groups
        )
        ends = graph.edge_index()
        self.fixed = (ends[0] == ends[1]) | clean.isinf()
        self.clean = clean.clamp(min=0)
        self.change = torch.where(self.clean > 0, -self.clean, 1.0)
        unit = signed_unit(pair_bits(key, *(ends.sort(0).values if symmetric else ends)).to(clean.dtype))
        self.logits = 2 * unit.atanh()
        self.budget = int(settings.budget * given.coalesced.base.graph.num_edges)
        self.step = _STEP / settings.inner_steps**0.5

    def leaves(self) -> list[Tensor]:
        return [self.logits]

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        if (grad := grads[0]) is not None:
            grad = grad + grad[self.base.graph.outgoing.eid] if self.base.symmetric else grad
            self.logits = self.logits.detach() + self.step * grad / (grad.square().mean().sqrt() + 1e-30)

    def apply(self, view: View) -> View:
        logits = self.logits.masked_fill(self.fixed, -1e30)
        ranked = torch.cat([logits.detach(), logits.new_full((1,), -1e29)])
        bar = ranked.topk(min(self.budget + 1, len(ranked)), sorted=False).values.min().clamp(min=-1e29)
        flipped = ((logits - bar) / _TEMPERATURE).sigmoid() if logits.requires_grad else logits > bar
        return replace(view, adjacency=Adjacency(self.base.graph, self.clean + self.change * flipped))
