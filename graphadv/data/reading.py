"""From whatever form the user's data has to a checked `Dataset`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv.data.checks import check_inputs
from graphadv.data.dataset import Dataset, digest
from graphadv.data.edge_data import named_weights, plain_weights
from graphadv.data.labels import check_varied, read_labels
from graphadv.data.samplers import loaded_ids
from graphadv.data.split import MASKS, PARTS, drawn_split, named_split
from graphadv.edges import sparse_edges
from graphadv.settings import Settings

_OGB_METRICS = {"acc": "accuracy", "rocauc": "rocauc", "ap": "ap", "rmse": "rmse", "mae": "mae"}


def read(data: Any, split: Any, settings: Settings, training: bool = True, classes: list[int] | None = None) -> Dataset:
    """`data` is a PyG Data, a PyG or OGB data set, loaders of graphs, or a DeepRobust data set.

    A split is only drawn for `training`. `classes` are those of a trained model.
    """
    metric = settings.metric or _OGB_METRICS.get(getattr(data, "eval_metric", ""))
    kind = settings.task or _ogb_kind(data)
    if split is None and hasattr(data, "get_idx_split"):
        split = data.get_idx_split()
    if hasattr(data, "idx_train") and split is None:
        split = dict(zip(PARTS, (data.idx_train, data.idx_val, data.idx_test), strict=True))
    data, split = _unpack(data, split)
    dataset = _unlabelled(data)
    if dataset.y is None and not settings.supervised:
        return dataset
    everything = dataset.split["train"]
    split = named_split(split, data, len(everything), settings.fold)
    train = split["train"] if split and len(split["train"]) else None
    task, y, classes = labels = read_labels(dataset.y, len(everything), kind, metric, train, classes)
    fingerprints = digest(y), digest(*(tensor(getattr(data, name, None)) for name in MASKS))
    dataset = replace(dataset, task=task, y=y, split=split, classes=classes, fingerprints=fingerprints)
    check_varied(labels, everything, "y")
    for part, ids in split.items():
        if missing := len(ids) - len(dataset.labelled(part)):
            warnings.warn(f"{missing} of the {len(ids)} {part} rows have no label in y, and are left out", stacklevel=2)
    if training and not split:
        dataset = replace(dataset, split=drawn_split(dataset.has_label, settings.seed))
        warnings.warn(
            f"the data has no split, so 60% / 20% / 20% of its labels were drawn with seed={settings.seed}",
            stacklevel=2,
        )
    if training:
        check_varied(labels, dataset.split["train"], "train_mask, or split['train'],")
    if metric is None:  # test labels do not shape a run
        known = [dataset.labelled(part) for part in dataset.split if part != "test" or not training]
        dataset = replace(dataset, task=task.suited_to(y[torch.cat(known).to(y.device)] if known else y))
    return dataset


def read_inputs(data: Any) -> Dataset:
    """Only what a model needs. The labels are not looked at."""
    return _unlabelled(_unpack(data, None)[0])


def _unlabelled(data: Any) -> Dataset:
    fields = _joined(data) if isinstance(data, list) else fields_of(data, report=True)
    check_inputs(fields["x"], fields["edge_weight"], fields["edge_attr"])
    ids = torch.arange(len(data) if isinstance(data, list) else fields["nodes"])
    return Dataset(**fields, task=None, split=dict(zip(PARTS, (ids, ids[:0], ids[:0]), strict=True)))


def _ogb_kind(data: Any) -> str | None:
    described = str(getattr(data, "task_type", ""))
    return next((kind for kind in ("binary", "multiclass", "regression") if kind in described), None)


def _unpack(data: Any, split: Any) -> tuple[Any, Any]:
    """One graph, or a list of graphs, and the split that loaders imply."""
    if isinstance(data, Mapping) and data and set(data) <= {*PARTS, "val"}:
        if split is not None:
            raise ValueError("split cannot be given together with a data set or loader for each part")
        graphs: list[Any] = []
        split, owners = {}, dict[tuple[int, int], str]()
        for part, member in data.items():
            source, ids = _source(member)
            for index in ids:
                if (owner := owners.setdefault((id(source), index), part)) != part:
                    raise ValueError(f"{owner} and {part} overlap, as in graph {index}; see the loaders' samplers")
            member = _graphs(source, ids)
            split[part] = torch.arange(len(graphs), len(graphs) + len(member))
            graphs += member
        return graphs, split
    if hasattr(data, "node_types"):
        raise ValueError("data is heterogeneous; convert it with data.to_homogeneous()")
    if hasattr(data, "to_data_list"):
        return data.to_data_list(), split
    if hasattr(data, "to_namedtuple") or hasattr(data, "adj"):
        return data, split
    graphs = _graphs(*_source(data))
    return graphs[0] if len(graphs) == 1 else graphs, split


def _source(data: Any) -> tuple[Any, Sequence[int]]:
    """A data set, and which of its graphs are meant."""
    dataset = data.dataset if isinstance(data, torch.utils.data.DataLoader) else data
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, str | Mapping):
        raise ValueError(f"data must be a PyG Data, data set or loaders, not {type(data).__name__}")
    return dataset, range(len(dataset)) if dataset is data else loaded_ids(data)


def _graphs(dataset: Any, ids: Sequence[int]) -> list[Any]:
    graphs = [_as_graph(dataset[index]) for index in ids]
    if not graphs:
        raise ValueError("data holds no graph")
    return graphs


def _as_graph(item: Any) -> Any:
    if isinstance(item, tuple) and isinstance(item[0], dict):  # OGB's library-agnostic form
        from torch_geometric.data import Data

        graph, label = item
        y = tensor(label)
        return Data(
            x=tensor(graph["node_feat"]),
            edge_index=tensor(graph["edge_index"]),
            edge_attr=tensor(graph["edge_feat"]),
            num_nodes=graph["num_nodes"],
            y=y,
        )
    if not hasattr(item, "to_namedtuple"):
        raise ValueError(f"data must hold PyG Data objects, not {type(item).__name__}")
    return item


def tensor(value: Any) -> Any:
    """NumPy arrays and SciPy matrices as tensors; dense ones share their memory."""
    if hasattr(value, "tocoo"):
        value = value.tocoo()
        indices = torch.from_numpy(np.stack([value.row, value.col])).long()
        return torch.sparse_coo_tensor(indices, tensor(value.data), value.shape, check_invariants=True).coalesce()
    if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biuf":
        with warnings.catch_warnings(action="ignore"):  # a read-only memory map is never written
            return torch.as_tensor(value)
    return value.detach() if isinstance(value, Tensor) else value


def edges_of(matrix: Any, transposed: bool = False) -> tuple[Tensor, Tensor | None]:
    """A matrix with sources as its rows, or if `transposed` as its columns, as edges and weights."""
    edge_index, weight = sparse_edges(tensor(matrix))
    edge_index, weight = edge_index[:, weight != 0], weight[weight != 0].float()
    return edge_index if transposed else edge_index.flip(0), None if (weight == 1).all() else weight


def fields_of(graph: Any, many: bool = False, report: bool = False) -> dict[str, Any]:
    def get(*names: str) -> Any:
        return next((tensor(v) for name in names if (v := getattr(graph, name, None)) is not None), None)

    x, edge_index, weight, attr = (get("x", "features"), get("edge_index"), get("edge_weight"), get("edge_attr"))
    nodes = None
    if edge_index is None:
        if (matrix := get("adj", "adj_t")) is None:
            raise ValueError("edge_index is missing")
        nodes, (edge_index, weight) = len(matrix), edges_of(matrix, transposed=get("adj") is None)
    for name, value in (("x", x), ("edge_index", edge_index), ("edge_weight", weight), ("edge_attr", attr)):
        if value is not None and not isinstance(value, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"edge_index must have shape (2, edges), not {tuple(edge_index.shape)}")
    if edge_index.shape[1] > many:  # a graph of a data set may have a weight of its own, and a single edge
        named = named_weights(graph, edge_index.shape[1], report)
        weight = tensor(named) if weight is None else weight
    weight = plain_weights(weight)
    for name, value in (("edge_weight", weight), ("edge_attr", attr)):
        if value is not None and value.shape[:1] != edge_index.shape[1:]:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but there are {edge_index.shape[1]} edges")

    y = get("y", "labels")
    if x is not None:
        if x.dim() not in (1, 2):
            raise ValueError(f"x must be nodes × features, not {tuple(x.shape)}")
        x = x[:, None] if x.dim() == 1 else x
        nodes, x = len(x), x if x.shape[1] else None
    elif nodes is None:
        by_labels = not many and isinstance(y, Tensor) and y.dim() and "num_nodes" not in graph
        nodes = len(y) if by_labels else graph.num_nodes
    return {"nodes": nodes, "x": x, "edge_index": edge_index, "edge_weight": weight, "edge_attr": attr, "y": y}


def _joined(graphs: list[Any]) -> dict[str, Any]:
    """The graphs end to end. Each keeps its own node ids."""
    each = [fields_of(graph, many=True, report=graph is graphs[0]) for graph in graphs]
    sizes = torch.tensor([[0, 0]] + [[fields["nodes"], fields["edge_index"].shape[1]] for fields in each])
    if (sizes[1:, 0] == 0).any():
        raise ValueError(f"graph {int(sizes[1:, 0].argmin())} has no nodes")
    if all(isinstance(y := fields["y"], Tensor) and y.shape[:1] == (fields["nodes"],) != (1,) for fields in each):
        raise ValueError("y has a row for each node; for a node task, join the graphs into one Data")
    node_ptr, edge_ptr = sizes.cumsum(0).t().contiguous()
    joined: dict[str, Any] = {"nodes": int(node_ptr[-1]), "node_ptr": node_ptr, "edge_ptr": edge_ptr}
    for name in ("x", "edge_index", "edge_weight", "edge_attr", "y"):
        values = [fields[name] for fields in each]
        missing = [index for index, value in enumerate(values) if value is None]
        if missing and len(missing) < len(values):
            raise ValueError(f"{name} is missing in graph {missing[0]}, but other graphs have it")
        try:
            if name == "y" and not missing:
                values = [torch.as_tensor(value).reshape(1, -1) for value in values]
            joined[name] = None if missing else torch.cat(values, int(name == "edge_index")).to_dense().cpu()
        except RuntimeError as error:
            raise ValueError(f"{name} must have the same width in every graph: {error}") from None
    ends = joined["edge_index"]
    owner = torch.repeat_interleave(sizes[1:, 1])
    if len(wrong := ((ends < 0) | (ends >= sizes[1:, 0][owner])).nonzero()):
        graph, node = int(owner[wrong[0, 1]]), int(ends[tuple(wrong[0])])
        raise ValueError(f"edge_index of graph {graph} has id {node}, but it has {int(sizes[graph + 1, 0])} nodes")
    return joined
