"""Checks of values, made once on entry. Shapes and ids are checked by the kernels."""

from typing import Any

import torch
from torch import Tensor


def check_finite(name: str, values: Any, least: float | None = None) -> None:
    if values is None:
        return
    if not isinstance(values, Tensor) or values.is_complex():
        raise ValueError(f"{name} must be a tensor of real numbers, not {type(values).__name__}")
    sparse = values.layout != torch.strided
    values = values.detach().to_sparse_coo().coalesce().values() if sparse else values.detach()
    if values.numel() == 0 or values.dtype == torch.bool:
        return
    low, high = values.aminmax()  # one pass, with no temporary, and NaN if there is any
    if low.isfinite() and high.isfinite() and (least is None or low >= least):
        return
    wrong = ~values.isfinite() if least is None else ~values.isfinite() | (values < least)
    at = wrong.nonzero()[0].tolist()
    expected = "finite" if least is None else f"finite and at least {least}"
    raise ValueError(f"{name} must be {expected}, but has {values[tuple(at)].item()}" + ("" if sparse else f" at {at}"))


def check_inputs(x: Any, edge_weight: Any, edge_attr: Any = None) -> None:
    check_finite("x", x)
    check_finite("edge_weight", edge_weight, least=0)
    check_finite("edge_attr", edge_attr)
    if edge_weight is not None and edge_weight.dim() != 1:
        raise ValueError(f"edge_weight must have one value for each edge, not shape {tuple(edge_weight.shape)}")


def check_eps(eps: Any, edges: int) -> None:
    if isinstance(eps, Tensor):
        check_finite("eps", eps, least=0)
        if eps.shape != (edges,) or not eps.is_floating_point():
            raise ValueError(
                f"eps must have one value for each of the {edges} edges, as floats, not {eps.dtype} {tuple(eps.shape)}"
            )
