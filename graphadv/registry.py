"""Where each named part lives. A part is imported when it is first used, so `--help` needs no torch."""

import pkgutil
from functools import cache
from typing import Any

MODELS = {
    "gated": "nn.gated:Gated",
    "gpr": "nn.gpr:GPR",
    "residual": "nn.residual:Residual",
    "gcn": "nn.gcn:GCN",
    "sage": "nn.sage:SAGE",
    "gin": "nn.gin:GIN",
    "gat": "nn.gat:GAT",
    "mlp": "nn.stack:Stack",
}
TASKS = {
    "multiclass": "tasks.multiclass:Multiclass",
    "binary": "tasks.binary:Binary",
    "regression": "tasks.regression:Regression",
}
OBJECTIVES = {
    "consistency": "objectives.consistency:Consistency",
    "contrastive": "objectives.contrastive:Contrastive",
    "flag": "objectives.flag:Flag",
}
PERTURBATIONS = {  # of the edges in training, by the setting `attack`
    "sign": "adversary.all_pairs:edge_weights",
    "noise": "adversary.all_pairs:edge_weights",
    "gumbel": "adversary.flips:Flips",
}
ATTACKS = {  # of `evaluate`
    "random": "attacks.blind:random",
    "dice": "attacks.blind:dice",
    "prbcd": "attacks.gradient:prbcd",
    "grbcd": "attacks.gradient:grbcd",
    "search": "attacks.search:search",
    "inject": "attacks.inject:inject",
    "lure": "attacks.lure:lure",
    "features": "attacks.features:features",
}
BY_EDITS = ("features",)  # attacks whose budget is a number of entries of x for each node, not a share of the edges


@cache
def part(place: str) -> Any:
    return pkgutil.resolve_name(f"graphadv.{place}")
