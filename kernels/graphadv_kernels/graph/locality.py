"""An order of the nodes that keeps neighbours close in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphadv_kernels.graph import Graph
from graphadv_kernels.runtime.launcher import Bytes, Int32s, kernel


@kernel
def _breadth_first(dtype: torch.dtype) -> Callable[..., None]:
    """One task walks the whole graph, along edges of both directions. `order` is its queue."""

    def body(
        task: int, tasks: int, nodes: int, in_ptr: Int32s, in_col: Int32s, out_ptr: Int32s,
        out_col: Int32s, seen: Bytes, order: Int32s,
    ) -> None:  # fmt: skip
        found = unseen = 0
        for visited in range(nodes):
            if visited == found:
                while seen[unseen]:
                    unseen += 1
                order[found], seen[unseen] = unseen, 1
                found += 1
            node = order[visited]
            for ptr, col in ((in_ptr, in_col), (out_ptr, out_col)):
                for slot in range(ptr[node], ptr[node + 1]):
                    if not seen[col[slot]]:
                        order[found], seen[col[slot]] = col[slot], 1
                        found += 1

    return body


def breadth_first_order(edge_index: Tensor, nodes: int) -> Tensor:
    """All node ids, as int32 on the CPU. Numbered in this order, gathers miss the cache less."""
    graph = Graph(edge_index.cpu(), nodes)
    order = graph.incoming.ptr.new_empty(nodes)
    seen = order.new_zeros(nodes, dtype=torch.uint8)
    _breadth_first(torch.float32)(1, nodes, *graph.incoming[:2], *graph.outgoing[:2], seen, order)
    return order
