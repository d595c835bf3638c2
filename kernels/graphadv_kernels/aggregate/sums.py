"""Two operators between edges and their targets, each the other's derivative."""

import math
from typing import Any

from torch import Tensor

from graphadv_kernels.aggregate import reference
from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.memory import empty
from graphadv_kernels.runtime.operators import Operator


def sum_rows(values: Tensor, csr: CSR, backend: str) -> Tensor:
    """For each row, the sum of its edges' values. `values` is fp32 or fp64."""
    if backend == "reference":
        return reference.degree(csr, values)
    return edge_sum(values, list(csr), backend)


def broadcast_rows(values: Tensor, csr: CSR, backend: str) -> Tensor:
    """For each edge, its row's value. Unlike indexing, its derivative needs no atomics."""
    if backend == "reference":
        return reference.broadcast(csr, values)
    return edge_broadcast(values, list(csr), backend)


def _edge_sum(values: Tensor, csr: list[Tensor | None], backend: str) -> Tensor:
    """out[r] = Σ values[e] over the edges e of row r. Shapes: edges × ... to rows × ..."""
    rows = CSR._make(csr)
    out = empty((rows.rows, *values.shape[1:]), values)
    heads = math.prod(values.shape[1:])
    bodies("aggregate", backend).row_sum(rows, heads, values.contiguous(), None, out)
    return out


def _edge_broadcast(values: Tensor, csr: list[Tensor | None], backend: str) -> Tensor:
    """out[e] = values[r] for the edges e of row r. Shapes: rows × ... to edges × ..."""
    rows = CSR._make(csr)
    out = empty((rows.edges, *values.shape[1:]), values)
    heads = math.prod(values.shape[1:])
    bodies("aggregate", backend).broadcast(rows, heads, values.contiguous(), out)
    return out


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.rest = inputs[1:]


edge_sum: Operator = Operator(
    "edge_sum",
    _edge_sum,
    lambda values, csr, backend: values.new_empty(CSR._make(csr).rows, *values.shape[1:]),
    _save,
    lambda ctx, grad: (edge_broadcast(grad, *ctx.rest), None, None),
    reference=lambda values, csr, backend: reference.degree(CSR._make(csr), values),
)
edge_broadcast: Operator = Operator(
    "edge_broadcast",
    _edge_broadcast,
    lambda values, csr, backend: values.new_empty(CSR._make(csr).edges, *values.shape[1:]),
    _save,
    lambda ctx, grad: (edge_sum(grad, *ctx.rest), None, None),
    reference=lambda values, csr, backend: reference.broadcast(CSR._make(csr), values),
)
