"""Elementwise messages in Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv_kernels.graph.csr import CSR
from graphadv_kernels.runtime.launcher import Int32s, Reals, Stored, device_function, kernel, task_count
from graphadv_kernels.runtime.rows import column_tiles, edges_ahead
from graphadv_kernels.runtime.tasks import task_rows
from graphadv_kernels.runtime.vectors import exp, given, load, prefetch, store, total, where, zeros


@device_function
def _identity(z: Any) -> tuple[Any, Any]:
    """Each activation gives its value and its derivative."""
    return z, np.float32(1)


@device_function
def _relu(z: Any) -> tuple[Any, Any]:
    nothing = where(z <= 0, 0, z)
    return nothing, where(z <= 0, nothing, 1)


@device_function
def _sigmoid(z: Any) -> tuple[Any, Any]:
    active = 1 / (1 + exp(where(z < -80, 80, 0 - z)))
    return active, active - active * active


@device_function
def _tanh(z: Any) -> tuple[Any, Any]:
    half, slope = _sigmoid(z + z)
    return half + half - 1, 4 * slope


_ACTIVATIONS = {"identity": _identity, "relu": _relu, "sigmoid": _sigmoid, "tanh": _tanh}


@kernel
def _walk(
    dtype: torch.dtype, width: int, by_source: bool, activation: str, has_edge: bool, has_target: bool, has_gain: bool,
    has_value: bool,
) -> Callable[..., None]:  # fmt: skip
    """One pass of `operator.py` over `width` features from `offset` on. A task owns a range of rows."""
    one, activate = (np.float64 if dtype == torch.float64 else np.float32)(1), _ACTIVATIONS[activation]
    ahead = edges_ahead(width, dtype)

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, stride: int, offset: int,
        x: Stored, edge: Stored, target: Stored, gain: Stored, value: Stored, weight: Reals, grad: Stored,
        first: Stored, second: Stored, third: Stored, dedge: Stored, dweight: Reals,
    ) -> None:  # fmt: skip
        last_slot = ptr[rows] - 1
        for row in range(*task_rows(ptr, rows, task, tasks)):
            own = row * stride + offset
            first_sum = second_sum = third_sum = zeros(x, width)
            for slot in range(np.int64(ptr[row]), np.int64(ptr[row + 1])):
                later = min(slot + ahead, last_slot)
                soon = col[later] * stride + offset
                prefetch(grad if by_source else x, soon, width)
                if by_source and has_target:
                    prefetch(target, soon, width)
                if by_source and has_gain:
                    prefetch(gain, soon, width)
                if not by_source and has_value:
                    prefetch(value, soon, width)
                if given(eid):
                    prefetch(weight, eid[later] if given(weight) else 0, 1)
                    if has_edge:
                        prefetch(edge, eid[later] * stride + offset, width)
                    if given(dedge):
                        prefetch(dedge, eid[later] * stride + offset, width)

                other, e = col[slot] * stride + offset, eid[slot] if given(eid) else slot
                j, i = (own, other) if by_source else (other, own)
                strength, sent = weight[e] if given(weight) else one, load(x, j, width)
                z = sent * load(gain, i, width) if has_gain else sent
                if has_edge:
                    z += load(edge, e * stride + offset, width)
                if has_target:
                    z += load(target, i, width)
                active, slope = activate(z)
                factor = load(value, j, width) if has_value else one
                d = slope * factor * strength
                if by_source:
                    g = load(grad, i, width)
                    first_sum += g * d * load(gain, i, width) if has_gain else g * d
                    if has_value:
                        second_sum += g * strength * active
                    if has_edge and given(dedge):
                        store(dedge, e * stride + offset, g * d)
                    if given(dweight):
                        found = total(g * active * factor)
                        dweight[e] = dweight[e] + found if offset else found
                else:
                    first_sum += active * factor * strength
                    if has_target:
                        second_sum += d
                    if has_gain:
                        third_sum += d * sent
            if given(first):
                store(first, own, first_sum)
            if given(second):
                store(second, own, second_sum)
            if given(third):
                store(third, own, third_sum)

    return body


def walk(
    csr: CSR, activation: str, inputs: list[Any], grad: Tensor | None, sums: list[Any], dedge: Tensor | None,
    dweight: Tensor | None,
) -> None:  # fmt: skip
    x, present = inputs[0], [t is not None for t in inputs[1:5]]
    stride = x.shape[1:].numel()
    for offset, width in column_tiles(stride):
        _walk(x.dtype, width, grad is not None, activation, *present)(
            task_count((csr.edges + 2 * csr.rows) * (width // 4 + 3)), *csr[:3], csr.rows, stride, offset, *inputs,
            grad, *sums, dedge, dweight,
        )  # fmt: skip
