"""Elementwise messages in Numba."""

# mypy: disable-error-code="valid-type, index"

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
    has_value: bool, depth: int,
) -> Callable[..., None]:  # fmt: skip
    """One pass of `operator.py` over `width` features from `offset` on. `depth` is the rows of the basis, if any.

    A task owns a range of rows, and its own part of the basis's gradient.
    """
    one, activate = (np.float64 if dtype == torch.float64 else np.float32)(1), _ACTIVATIONS[activation]
    ahead, Terms, has_term = edges_ahead(width, dtype), Reals if depth else Stored, has_edge and not depth

    def body(
        task: int, tasks: int, ptr: Int32s, col: Int32s, eid: Int32s, rows: int, stride: int, offset: int,
        x: Stored, edge: Terms, target: Stored, gain: Stored, value: Stored, weight: Reals, basis: Reals,
        grad: Stored, first: Stored, second: Stored, third: Stored, dedge: Terms, dweight: Reals, dbases: Reals,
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
                    if depth:
                        prefetch(edge, eid[later] * depth, depth)
                    if has_term:
                        prefetch(edge, eid[later] * stride + offset, width)
                    if has_term and given(dedge):
                        prefetch(dedge, eid[later] * stride + offset, width)

                other, e = col[slot] * stride + offset, eid[slot] if given(eid) else slot
                j, i = (own, other) if by_source else (other, own)
                strength, sent = weight[e] if given(weight) else one, load(x, j, width)
                z = sent * load(gain, i, width) if has_gain else sent
                if has_term:
                    z += load(edge, e * stride + offset, width)
                if depth:
                    for k in range(depth):
                        z += load(basis, k * stride + offset, width) * edge[e * depth + k]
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
                    if has_term and given(dedge):
                        store(dedge, e * stride + offset, g * d)
                    if depth and given(dbases):
                        for k in range(depth):
                            at = (task * depth + k) * stride + offset
                            store(dbases, at, load(dbases, at, width) + g * d * edge[e * depth + k])
                    if depth and given(dedge):
                        for k in range(depth):
                            along = total(g * d * load(basis, k * stride + offset, width))
                            dedge[e * depth + k] = dedge[e * depth + k] + along if offset else along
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
    dweight: Tensor | None, dbasis: Tensor | None,
) -> None:  # fmt: skip
    x, present = inputs[0], [t is not None for t in inputs[1:5]]
    stride, depth = x.shape[1:].numel(), 0 if inputs[-1] is None else len(inputs[-1])
    tasks = task_count((csr.edges + 2 * csr.rows) * (stride // 4 + 3))
    tasks = tasks if dbasis is None else min(tasks, task_count(csr.edges * 512 // depth))  # keeps the parts small
    parts = None if dbasis is None else dbasis.new_zeros(tasks, *dbasis.shape)
    for offset, width in column_tiles(stride):
        _walk(x.dtype, width, grad is not None, activation, *present, depth)(
            tasks, *csr[:3], csr.rows, stride, offset, *inputs, grad, *sums, dedge, dweight, parts
        )
    if parts is not None:
        torch.sum(parts, 0, out=dbasis)
