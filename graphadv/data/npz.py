"""Graphs in the common `.npz` layouts. Nothing is unpickled."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch_geometric.data import Data

from graphadv.data.reading import edges_of, tensor

_MASKS = ("train_mask", "val_mask", "test_mask")


def undirected_edges(matrix: Any) -> Tensor:
    """The edges of a matrix in both directions, without weights or loops, sorted by target."""
    matrix = sp.csr_array(matrix + matrix.T != 0).astype(np.float32)
    return edges_of(matrix - sp.diags_array(matrix.diagonal()), transposed=True)[0]


def edges_from_pairs(pairs: Any, nodes: int) -> Tensor:
    return undirected_edges(sp.coo_array((np.ones(len(pairs)), pairs.T), shape=(nodes, nodes)))


def with_split(data: Data, *parts: Any) -> Data:
    for name, ids in zip(_MASKS, parts, strict=True):
        data[name] = torch.zeros(len(data.y), dtype=torch.bool).index_fill_(0, torch.as_tensor(ids), True)
    return data


def read_npz(path: Path, largest_component: bool = False) -> Data:
    """The layout of gnn-benchmark and DeepRobust, of heterophilous-graphs, or of GraphSAINT."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            data = (
                _gnn_benchmark(arrays)
                if "adj_data" in arrays
                else _heterophilous(arrays)
                if "edges" in arrays
                else _graphsaint(path)
            )
    except (KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is in none of the known .npz layouts: {error}") from None
    if not largest_component:
        return data
    matrix = sp.coo_array((np.ones(data.num_edges), data.edge_index.numpy()), shape=(len(data.y),) * 2)
    component = sp.csgraph.connected_components(matrix, directed=False)[1]
    return data.subgraph(torch.from_numpy(component == np.bincount(component).argmax()))


def _gnn_benchmark(arrays: Any) -> Data:
    def matrix(name: str) -> Any:
        parts = tuple(arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
        return sp.csr_array(parts, shape=arrays[f"{name}_shape"])

    x = matrix("attr").astype(np.float32).toarray() if "attr_data" in arrays else arrays.get("attr_matrix")
    y = tensor(arrays["labels"]).long()
    return Data(x=tensor(x), edge_index=undirected_edges(matrix("adj")), y=y, num_nodes=len(y))


def _heterophilous(arrays: Any) -> Data:
    x, y = tensor(arrays["node_features"]).float(), tensor(arrays["node_labels"]).long()
    masks = {name: tensor(arrays[f"{name}s"]).t() for name in _MASKS}
    return Data(x=x, edge_index=edges_from_pairs(arrays["edges"], len(y)), y=y, **masks)


def _graphsaint(path: Path) -> Data:
    """An adjacency, with class_map.json, role.json and perhaps feats.npy beside it."""
    if not path.with_name("class_map.json").exists():
        raise KeyError("it has no 'adj_data' or 'edges', and there is no class_map.json beside it")
    labels, roles = (json.loads(path.with_name(name).read_bytes()) for name in ("class_map.json", "role.json"))
    y, features = (torch.tensor([labels[str(node)] for node in range(len(labels))]), path.with_name("feats.npy"))
    x = tensor(np.load(features)).float() if features.exists() else None
    data = Data(x=x, edge_index=undirected_edges(sp.load_npz(path)), y=y, num_nodes=len(y))
    return with_split(data, roles["tr"], roles["va"], roles["te"])
