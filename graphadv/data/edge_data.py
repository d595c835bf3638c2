"""Which of the values on a graph's edges are its weights."""

import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor

from graphadv.data.checks import check_inputs
from graphadv.data.dataset import Dataset

_WEIGHTS = ("edge_weight", "edge_weights", "weight", "weights")  # `from_networkx` leaves "weight"
_NO_WEIGHTS = ("edge_attr", "edge_index", "e_id", "x", "y", "batch", "n_id")


def named_weights(graph: Any, edges: int, report: bool) -> Any:
    """The weights under one of their usual names. With `report`, other numbers for each edge are named as unused."""
    items = graph.to_dict().items() if hasattr(graph, "to_dict") else vars(graph).items()
    columns = {name: v for name, v in items if tuple(getattr(v, "shape", ())) in ((edges,), (edges, 1))}
    names = [name for usual in _WEIGHTS for name in columns if name.lower() == usual]
    chosen = next(iter(names), None)
    for name, value in columns.items() if report else ():
        if name not in (chosen, *_NO_WEIGHTS) and "bool" not in str(value.dtype) and not name.endswith("_mask"):
            warnings.warn(
                f"{name} has a number for each edge, but is not used; weights go under edge_weight", stacklevel=2
            )
    return None if chosen is None else getattr(graph, chosen)


def plain_weights(weight: Any) -> Any:
    """Weights in a column, or as whole numbers, as a vector of floats."""
    if not isinstance(weight, Tensor):
        return weight
    weight = weight[:, 0] if weight.shape[1:] == (1,) else weight
    return weight if weight.is_floating_point() else weight.float()


def as_weights(attr: Tensor | None) -> Tensor | None:
    """PyG's other place for weights is one column of `edge_attr`. Whole numbers from 0 are categories."""
    if attr is None or attr.shape[1:] not in ((), (1,)) or not (attr.is_floating_point() or (attr > 0).all()):
        return None
    return plain_weights(attr)


def for_model(dataset: Dataset, reads_edge_attr: bool) -> Dataset:
    """An `edge_attr` that the model does not read serves as weights, if it can."""
    if dataset.edge_attr is None or reads_edge_attr:
        return dataset
    if (
        dataset.edge_weight is None
        and not dataset.graph_level
        and (weight := as_weights(dataset.edge_attr)) is not None
    ):
        check_inputs(None, weight)
        return replace(dataset, edge_weight=weight, edge_attr=None, attr_is_weight=True)
    warnings.warn(
        "edge_attr is not used, as the model takes no edge features; if it holds weights, put them under edge_weight",
        stacklevel=2,
    )
    return dataset
