"""PyG's PRBCD and GRBCD (Geisler et al., 2021), against the model itself."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.attacks.victim import Predict, Victim


class _Seen(nn.Module):
    """PyG's attacks know only simple, unweighted graphs. This puts the weights and loops back."""

    def __init__(self, victim: Victim, predict: Predict) -> None:
        super().__init__()
        self.victim, self.predict = victim, predict

    def forward(self, x: Tensor, edge_index: Tensor, presence: Tensor) -> Tensor:
        return self.predict(*self.victim.inputs(edge_index, presence))


def gradient_flips(
    victim: Victim, budget: int, predict: Predict, labels: Tensor, scored: Tensor, greedy: bool, options: dict[str, Any]
) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # the package calls itself experimental
        from torch_geometric.contrib.nn import GRBCDAttack, PRBCDAttack

    defaults: dict[str, Any] = {"block_size": max(100_000, 4 * budget), "log": False}
    if not greedy:  # by default it resamples its block for 100 of 125 epochs
        defaults |= {"epochs_resampling": options.get("epochs", 125) * 4 // 5}
    attack = (GRBCDAttack if greedy else PRBCDAttack)(
        _Seen(victim, predict), is_undirected=victim.symmetric, **(defaults | options)
    )
    edge_index = victim.ends_of(victim.keys, both_ways=True)
    placeholder = torch.empty(victim.nodes, 0, device=edge_index.device)
    with torch.enable_grad():
        attacked, _ = attack.attack(placeholder, edge_index, labels, budget, scored)
    return victim.flips_to(attacked)
