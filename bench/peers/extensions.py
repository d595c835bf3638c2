"""Peers with compiled extensions: pyg-lib, pytorch_sparse and DGL.

They are built for older torch, so this script runs in their own environments and imports nothing of ours.
Its arguments are a function's name and a file of that function's arguments. It prints JSON.
"""

import importlib.util
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def sampled_epoch(graph: dict[str, Tensor], hidden: int, layers: int, batch_size: int, fanout: int) -> dict[str, float]:
    """Seconds to train GraphSAGE for an epoch on trimmed layers, in the type that a few steps show to be faster."""
    if importlib.util.find_spec("pyg_lib") is None:
        return {}
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.nn import GraphSAGE

    data = Data(x=graph["x"], edge_index=graph["edge_index"], y=graph["y"])
    loader = NeighborLoader(data, [fanout] * layers, graph["train_mask"], batch_size=batch_size, shuffle=True)
    model = GraphSAGE(data.num_features, hidden, layers, int(data.y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)

    def train(bf16: bool, steps: int | None) -> None:
        for batch in itertools.islice(loader, steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, bf16):
                hops = {f"{name}_per_hop": batch[name] for name in ("num_sampled_nodes", "num_sampled_edges")}
                out = model(batch.x, batch.edge_index, **hops)
            torch.nn.functional.cross_entropy(out[: batch.batch_size].float(), batch.y[: batch.batch_size]).backward()
            optimizer.step()

    bf16 = min((False, True), key=lambda bf16: min(_seconds(partial(train, bf16, 1)) for _ in range(4)))
    return {f"PyG on pyg-lib, {'bf16' if bf16 else 'fp32'}, plain": _seconds(partial(train, bf16, None))}


def aggregation(
    edge_index: Tensor, x: Tensor, weight: Tensor, upstream: Tensor, norms: list[float]
) -> dict[str, float]:
    """Seconds for the product and both gradients, whose norms must be `norms`. The edges are sorted by target."""
    x, weight, products = x.requires_grad_(), weight.requires_grad_(), {}
    if importlib.util.find_spec("torch_sparse"):
        from torch_sparse import SparseTensor

        matrix = SparseTensor(row=edge_index[1], col=edge_index[0], sparse_sizes=(len(x), len(x))).fill_cache_()
        products["pytorch_sparse"] = lambda: matrix.set_value(weight, layout="coo") @ x
    if importlib.util.find_spec("dgl"):
        os.environ["DGLBACKEND"] = "pytorch"  # or it writes a file into the home folder
        import dgl

        graph = dgl.graph(tuple(edge_index), num_nodes=len(x), idtype=torch.int32)
        graph.create_formats_()
        products["DGL"] = lambda: dgl.ops.u_mul_e_sum(graph, x, weight)

    def both(product: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        out = product()
        return out.detach(), *torch.autograd.grad(out, (x, weight), upstream)

    for product in products.values():
        torch.testing.assert_close([float(t.double().norm()) for t in both(product)], norms, rtol=1e-5, atol=0)
    return {name: statistics.median(_seconds(partial(both, job)) for _ in range(3)) for name, job in products.items()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**torch.load(sys.argv[2]))))
