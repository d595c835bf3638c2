"""Hand-written CSR autograd on stock PyTorch, which is cuSPARSE on a GPU.

The graph is sorted once in both directions. Weights are in CSR order, so the forward pass needs no
permutation. PyTorch's own autograd for a CSR tensor's values would build a dense n × n matrix.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class CsrGraph:
    def __init__(self, edge_index: Tensor, nodes: int, reduce: bool | None = None) -> None:
        """`edge_index` is sorted by target. `reduce` picks `sparse.mm(..., "sum")` over `@`."""
        self.source, self.target = edge_index
        assert (self.target.diff() >= 0).all()
        self.nodes, self.reduce = nodes, reduce
        self.order = self.source.argsort(stable=True)
        bounds = torch.arange(nodes + 1, device=edge_index.device)
        self.forward = torch.searchsorted(self.target, bounds).int(), self.source.int()
        self.backward = (torch.searchsorted(self.source[self.order], bounds).int(), self.target[self.order].int())

    def matrix(self, weight: Tensor, transposed: bool = False) -> Tensor:
        parts = (*self.backward, weight[self.order]) if transposed else (*self.forward, weight)
        return torch.sparse_csr_tensor(*parts, (self.nodes, self.nodes), check_invariants=False)

    def product(self, matrix: Tensor, x: Tensor) -> Tensor:
        """By default, the route that is faster on the CPU at this width and type."""
        reduce = x.is_cpu and (x.shape[1] >= 64 or x.element_size() == 2) if self.reduce is None else self.reduce
        return torch.sparse.mm(matrix, x, "sum") if reduce else matrix @ x

    def normalised(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`gcn_norm` of a graph without loops: the edges' coefficients, and the loops'."""
        degree = weight.new_ones(self.nodes).index_add(0, self.target, weight)
        scale = degree.rsqrt()
        return scale.index_select(0, self.target) * weight * scale.index_select(0, self.source), 1 / degree


class CsrAggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, graph: CsrGraph) -> Tensor:
        ctx.graph, weight = graph, weight.to(x.dtype)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        with torch.autocast(x.device.type, enabled=False):
            return graph.product(graph.matrix(weight), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), graph, grad = ctx.saved_tensors, ctx.graph, grad.contiguous()
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = graph.product(graph.matrix(weight, transposed=True), grad)
        if ctx.needs_input_grad[1]:  # sampled_addmm has no half-precision kernel
            pattern = graph.matrix(weight.float())
            dweight = torch.sparse.sampled_addmm(pattern, grad.float(), x.float().t(), beta=0).values()
        return dx, dweight, None


class CsrGCN(nn.Module):
    """Each layer aggregates on its narrower side. The graph's loops are laid in once."""

    def __init__(self, widths: list[int], dropout: float, edge_index: Tensor, nodes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.dropout, self.plain = dropout, CsrGraph(edge_index, nodes)
        looped = torch.cat([edge_index, torch.arange(nodes, device=edge_index.device).expand(2, -1)], 1)
        self.order = (looped[1] * nodes + looped[0]).argsort()
        self.graph = CsrGraph(looped[:, self.order], nodes)
        self.clean = self._coefficients(torch.ones_like(edge_index[0], dtype=torch.float32))

    def _coefficients(self, weight: Tensor) -> Tensor:
        return torch.cat(self.plain.normalised(weight)).index_select(0, self.order)

    def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor | None = None) -> Tensor:
        values = self.clean if weight is None else self._coefficients(weight)
        layer: Any
        for index, layer in enumerate(self.layers):
            if index:
                x = nn.functional.dropout(x.relu_(), self.dropout, self.training)
            if layer.out_features < layer.in_features:
                x = CsrAggregate.apply(nn.functional.linear(x, layer.weight), values, self.graph) + layer.bias
            else:
                x = layer(CsrAggregate.apply(x, values, self.graph))
        return x
