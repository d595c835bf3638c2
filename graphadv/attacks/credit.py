"""What each of many flips has done, when all were tried in one pass."""

import torch
from torch import Tensor

from graphadv.attacks.harm import Harm
from graphadv.attacks.pairs import fitting
from graphadv.attacks.victim import Victim
from graphadv_kernels import aggregate


class Credit:
    """A flip acts first on the nodes that it leads into, or on its graph. Those are its owners."""

    def __init__(self, victim: Victim, harm: Harm) -> None:
        self.victim, self.harm, self.pairs = victim, harm, victim.pairs
        self.price = 1.0 if harm.turns else 0.0  # what a flip has to gain to be among the best that are left

    def measured(self, keys: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Shares each row's gain among the flips that it owns or, if there are none, among its neighbours'."""
        owners, victim = self._owners(keys), self.victim
        gain = self._on_all_rows(self.harm.gain(before, after))
        touched = owners.flatten().bincount(minlength=len(gain)).to(gain.dtype)
        own = gain / touched.clamp(min=1)
        if victim.batch is None:
            graph = victim.view.graph.adjacency.graph
            nearby = gain * (touched == 0) / aggregate(graph, touched[:, None])[:, 0].clamp(min=1)
            own = own + aggregate(graph.reversed(), nearby[:, None])[:, 0]
        if len(owners) == 1 or not self.harm.turns:
            return own[owners].sum(0)
        low, high = own[owners].aminmax(dim=0)  # a start on the second row is idle unless that is worth finishing
        return high + low * ((low < 0) | (low >= self.price))

    def predicted(self, keys: Tensor, slopes: Tensor, out: Tensor, push: Tensor) -> Tensor:
        """The same from the gradient at each end. A row turns only once, so two near turns beat one by far."""
        if not self.harm.turns or self.victim.batch is not None:
            return slopes.sum(0)
        ends, slack = self.pairs.ends_of(keys), self._on_all_rows(self.harm.slack(out, push))
        slack, degree = slack[ends], self.pairs.degree[ends] + 1
        closed = slopes / slack * torch.where(self.pairs.has(keys), 1, degree / (degree + 1))  # a mean saturates
        gain = closed / (1 + closed.abs()) + torch.sigmoid(4 * closed.clamp(min=0).log()) / 2
        return torch.where(slack > 0, gain, slopes / 2).sum(0)

    def apart(self, keys: Tensor, among: Tensor | None = None) -> Tensor:
        """Which flips share no scored owner, or none in the mask `among`, with an earlier one."""
        scored = self.victim.scored if among is None else self.victim.scored[among]
        return fitting(self._owners(keys), keys.new_full((len(self.victim.clean),), 1 << 62).index_fill_(0, scored, 1))

    def _owners(self, keys: Tensor) -> Tensor:
        ends = self.pairs.ends_of(keys)
        return ends[int(not self.pairs.symmetric) :] if self.victim.batch is None else self.victim.batch[ends[:1]]

    def _on_all_rows(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.victim.clean)).index_copy_(0, self.victim.scored, values)
