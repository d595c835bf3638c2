"""Results that are kept for as long as the tensors that they came from have the same values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv.edges import same_values
from graphadv.torch_private import assert_on_device, count_of_writes

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Snapshot:
    """A copy of a tensor, which tells whether a tensor has those values."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy, self.version = tensor.detach().clone(), _version(tensor)

    def matches(self, tensor: Tensor) -> bool:
        """A write through `.data` or another library leaves no trace, so the values are always compared.

        If torch has counted no write to the same memory on a GPU, the host does not wait. The device
        compares, and stops the program rather than let it go on with what is stale.
        """
        if tensor.dtype != self.copy.dtype or tensor.device != self.copy.device:
            return False
        known, self.version = self.version, _version(tensor)
        if known is None or known != self.version:
            return same_values(_bits(self.copy), _bits(tensor))
        message = "a tensor that graphadv caches was changed through .data or by another library"
        assert_on_device((_bits(self.copy) == _bits(tensor)).all(), message)
        return True


class Memo:
    """The last result of a function. Arguments other than tensors are compared with `==`."""

    def __init__(self) -> None:
        self.kept: tuple[list[Any], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def __call__(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        """`compute(*arguments)`. It gets copies of the tensors, without gradients."""
        kept, self.kept = self.kept, None
        if kept is None or not all(map(_same, kept[0], arguments)):
            del kept  # or both results would be in memory
            seen = [Snapshot(each) if isinstance(each, Tensor) else each for each in arguments]
            kept = seen, compute(*(each.copy if isinstance(each, Snapshot) else each for each in seen))
        self.kept = kept
        return kept[1]


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Snapshot) and isinstance(new, Tensor):
        return old.matches(new)
    return type(old) is type(new) and old == new


def _bits(tensor: Tensor) -> Tensor:
    """Numbers as integers, which are quicker to compare, and among which NaN equals itself."""
    dense_floats = tensor.is_floating_point() and tensor.layout == torch.strided
    return tensor.detach().view(_INTEGERS[tensor.itemsize]) if dense_floats else tensor


def _version(tensor: Tensor) -> tuple[Any, ...] | None:
    """The storage counts, not its address, which the allocator gives to the next tensor."""
    if tensor.is_cpu or tensor.layout != torch.strided or tensor.is_inference():
        return None
    place = weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    return *place, count_of_writes(tensor)
