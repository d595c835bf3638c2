"""Generated graphs, for the demo, the tests and the benchmarks."""

from typing import Any

import torch
from torch import Tensor


def planted_edges(
    y: Tensor, classes: int, pairs: int, homophily: float, skew: float, generator: torch.Generator
) -> Tensor:
    """`pairs` undirected pairs as int32, each listed once. Node i has class i mod `classes`."""
    nodes = len(y)

    def draw(count: int, below: int) -> Tensor:  # a larger power gathers the edges at the first ids
        share = torch.rand(count, generator=generator, dtype=torch.float64).pow_(1 + skew)
        return share.mul_(below).int()

    parts = []
    for count in [1 << 22] * (pairs >> 22) + [pairs % (1 << 22)]:
        source, kin = draw(count, nodes), torch.rand(count, generator=generator) < homophily
        target = torch.where(kin, draw(count, nodes // classes) * classes + source % classes, draw(count, nodes))
        parts.append(torch.stack([source, torch.where(source == target, (target + classes) % nodes, target)]))
    return torch.cat(parts, 1)


def planted_graph(
    nodes: int = 2000,
    degree: float = 6,
    features: int = 32,
    classes: int = 5,
    homophily: float = 0.8,
    signal: float = 0.4,
    skew: float = 0.0,
    seed: int = 0,
) -> Any:
    """An undirected PyG `Data` whose classes show in both its edges and its noisy features.

    `skew=0` gives even degrees and `skew=1` a power law with hubs. A few pairs come twice. The
    split is 10% / 10% / 80%.
    """
    from torch_geometric.data import Data

    generator = torch.Generator().manual_seed(seed)
    y, names = torch.arange(nodes) % classes, torch.randperm(nodes, generator=generator)
    pairs = planted_edges(y, classes, int(nodes * degree / 2), homophily, skew, generator)
    edge_index = torch.empty(2, 2 * pairs.shape[1], dtype=torch.long)
    for place, ids in zip(edge_index.view(4, -1), (pairs[0], pairs[1], pairs[1], pairs[0]), strict=True):
        torch.index_select(names, 0, ids, out=place)  # shuffled, so that ids say nothing
    y = torch.empty_like(y).index_copy_(0, names, y)
    means = signal * torch.randn(classes, features, generator=generator)
    x = torch.randn(nodes, features, generator=generator).add_(means[y])
    lot = torch.rand(nodes, generator=generator)
    masks = {"train_mask": lot < 0.1, "val_mask": (lot >= 0.1) & (lot < 0.2), "test_mask": lot >= 0.2}
    return Data(x=x, edge_index=edge_index, y=y, **masks)
