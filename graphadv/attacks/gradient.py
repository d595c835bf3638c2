"""PyG's PRBCD and GRBCD (Geisler et al., 2021), against the model itself."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.attacks.victim import Victim

with warnings.catch_warnings(action="ignore"):  # the package calls itself experimental
    from torch_geometric.contrib.nn import GRBCDAttack, PRBCDAttack


class _Relaxed(nn.Module):
    """PyG's attacks know only simple, unweighted graphs. This puts weights, features, repeats and loops back."""

    def __init__(self, victim: Victim) -> None:
        super().__init__()
        self.victim = victim

    def forward(self, x: Tensor, edge_index: Tensor, presence: Tensor) -> Tensor:
        victim = self.victim
        return (victim.logits(victim.pairs.relaxed(edge_index, presence)) * victim.confidence).log_softmax(1)


def prbcd(victim: Victim, budget: int) -> Tensor:
    return _attack(PRBCDAttack, victim, budget, epochs_resampling=victim.options.get("epochs", 125) * 4 // 5)


def grbcd(victim: Victim, budget: int) -> Tensor:
    return _attack(GRBCDAttack, victim, budget)


def _attack(kind: Any, victim: Victim, budget: int, **defaults: Any) -> Tensor:
    pairs, classes = victim.pairs, victim.classes
    if victim.ignores_edges:
        return pairs.ends_of(pairs.keys[:0])
    if victim.gradient_fault:
        raise ValueError(f"{victim.gradient_fault}, so it would look robust to PRBCD; attack it with 'search'")
    options = {"block_size": max(100_000, 4 * budget), "log": False} | defaults | victim.options
    kind = type(kind.__name__, (kind,), {"coeffs": dict(kind.coeffs)})  # PyG writes options into this class attribute
    attack = kind(_Relaxed(victim), is_undirected=pairs.symmetric, **options)
    placeholder = torch.empty(pairs.nodes, 0, device=classes.device)
    with torch.enable_grad():
        attacked, _ = attack.attack(placeholder, pairs.ends_of(pairs.keys, True), classes, budget, victim.scored)
    return pairs.ends_of(pairs.flips_to(attacked))
