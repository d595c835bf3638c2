"""Each kernel, and the construction of a graph."""

from functools import partial
from typing import ClassVar

import torch

from bench.speed import kernels, messages
from bench.speed.graphs import DEVICE, graph, tiny
from bench.suite.job import Measured
from graphadv_kernels import Graph, aggregate


class Aggregate(Measured):
    param_names: ClassVar = ["graph", "width", "dtype", "gradients"]
    params: ClassVar = (
        [["skewed"], [7], ["float32"], [False, True]]
        if tiny()
        else [kernels.GRAPHS, [3, 47, 128, 512], ["float32", "bfloat16"], [False, True]]
    )

    def setup(self, name: str, width: int, dtype: str, gradients: bool) -> None:
        data = graph(name)
        x, upstream = torch.randn(2, data.num_nodes, width, device=DEVICE).to(getattr(torch, dtype))
        weight = torch.rand(data.num_edges, device=DEVICE, requires_grad=gradients)
        call = partial(aggregate, Graph(data.edge_index.to(DEVICE), data.num_nodes), norm="sym", self_loops=True)
        x = x.detach().requires_grad_(gradients)
        self.warm(partial(kernels.with_gradients, call, upstream, x, weight) if gradients else partial(call, x, weight))


class Messages(Measured):
    param_names: ClassVar = ["graph", "form"]
    params: ClassVar = [messages.GRAPHS[:1] if tiny() else messages.GRAPHS, messages.FORMS]

    def setup(self, name: str, form: str) -> None:
        self.warm(messages.jobs(name, form, DEVICE)["ours"])


class OtherKernels(Measured):
    param_names: ClassVar = ["kernel"]
    params: ClassVar = ["Graph", "sign_step_", "edge_softmax", "bias, ReLU, dropout", "soft cross-entropy"]

    def setup(self, kernel: str) -> None:
        self.warm(kernels.other_jobs(DEVICE)[kernel][0])
