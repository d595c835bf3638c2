"""A deep residual network, as the well-tuned baselines of Luo, Shi and Wu (2024) are."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphadv.batch import GraphBatch, View, first_rows
from graphadv.nn.builtin import BuiltIn, Config
from graphadv.nn.features import Features, linear
from graphadv.presets import BATCH_NORM, MANY_FEATURES, Formula
from graphadv.settings import Settings
from graphadv.training.footprint import Size
from graphadv_kernels.batch_norm import batch_norm
from graphadv_kernels.dense import dense


class Residual(BuiltIn):
    """A linear layer, then `layers` times x + dropout(relu(W · [h, Â · h])) with h = norm(x), then a linear layer."""

    trims, layer_peak = True, 8
    drops_dense = True  # or the skips learn the nodes by heart, and their neighbours have nothing left to teach
    presets: ClassVar = {
        "nodes": {"layers": 4, "dropout": 0.2, "eps": 0.3, "average": 0.9},
        "nodes, supervised": {
            "warmup": Formula(  # it overfits few labels early, and the adversary has to come before that
                "training labels / 50, within an eighth and a quarter of the epochs",
                lambda run: min(max(run.labels // 50, run.epochs // 8), run.epochs // 4),
            )
        },
        "nodes, classification": {"lam": 0.3},
        "node classes, many features": {"dropout": 0.5},
        **BATCH_NORM,
    }

    def __init__(self, config: Config, backend: str = "auto") -> None:
        super().__init__(config, backend)
        hidden = config.hidden
        self.first, self.last = nn.Linear(self.widths[0], hidden), nn.Linear(hidden, self.widths[-1])
        self.layers: Any = nn.ModuleList(nn.Linear(2 * hidden, hidden) for _ in range(config.layers))
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in range(config.layers) if config.batch_norm)

    @classmethod
    def activations(cls, size: Size, settings: Settings, passes: int) -> float:
        dropped = 2 * size.features * (size.features > MANY_FEATURES)
        return settings.hidden * (4 * settings.layers * passes + 6) + 4 * size.outputs + dropped

    def encode(self, x: Features, graph: GraphBatch) -> Tensor:
        backend = graph.adjacency.graph.backend
        return linear(self.prepared(x, backend), self.first.weight, self.first.bias, backend)

    def node_outputs(self, view: View) -> Tensor:
        x, backend, rate = view.encoded, view.adjacency.graph.backend, self.config.dropout if self.training else 0.0
        for index, layer in enumerate(self.layers):
            later = len(self.layers) - 1 - index
            h = (
                batch_norm(x, self.norms[index], False, backend)
                if self.norms
                else F.layer_norm(x, x.shape[1:]).to(x.dtype)
            )
            around = view.trimmed(later).aggregate(h, "row")
            x, h, around = (first_rows(each, view.graph.rows(later)) for each in (x, h, around))
            x = x + dense(torch.cat([h, around], 1), layer.weight, layer.bias, True, rate, backend)
        return dense(x, self.last.weight, self.last.bias, backend=backend)
