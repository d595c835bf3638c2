"""What a model's layers remember of the edge tensors that they saw last."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.edges import same_values
from graphadv.torch_private import assert_on_device, count_of_writes

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Snapshot:
    """A copy of a tensor's values, which tells whether the tensor still has them."""

    def __init__(self, tensor: Tensor) -> None:
        self.values, self.dtype, self.version = _bits(tensor).clone(), tensor.dtype, _version(tensor)

    def matches(self, tensor: Tensor, may_wait: bool) -> bool:
        """A write through `.data` or another library leaves no trace, so the values are always compared.

        Unless it `may_wait`, the host goes by torch's count of writes, and leaves the comparison to the
        device, which stops the program rather than let it go on with what is stale.
        """
        if tensor.dtype != self.dtype:
            return False
        version, tensor = _version(tensor), _bits(tensor)
        if may_wait or version is None or version != self.version or tensor.shape != self.values.shape:
            self.version = version
            return same_values(self.values, tensor)
        message = "a tensor that graphadv.accelerate caches was changed through .data or by another library"
        assert_on_device((self.values == tensor).all(), message)
        return True


def _bits(tensor: Tensor) -> Tensor:
    """Numbers as integers, which are quicker to compare, and among which NaN equals itself."""
    return tensor.detach().view(_INTEGERS[tensor.itemsize]) if tensor.is_floating_point() else tensor


def _version(tensor: Tensor) -> tuple[int, int] | None:
    counted = tensor.layout == torch.strided and not tensor.is_inference()
    return (count_of_writes(tensor), tensor.data_ptr()) if counted else None


class GraphCache:
    """Shared by a model's layers. An entry goes when its tensor is freed. Copies and pickles are empty."""

    def __init__(self, backend: str = "auto", room: int = 8, warns: bool = True) -> None:
        self.backend, self.room, self.warns = backend, room, warns
        self._entries: OrderedDict[Any, tuple[Any, Snapshot, dict[Any, Any]]] = OrderedDict()
        self._notes: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (self.backend, self.room, self.warns)

    def notes(self, layer: nn.Module) -> dict[Any, Any]:
        """What earlier calls of the layer found out."""
        return self._notes.setdefault(layer, {})

    def derived(self, owner: Tensor, edge_index: Tensor) -> dict[Any, Any]:
        """The place for all that follows from `edge_index` alone. It is empty again once the edges change."""
        key, cache = (id(owner), torch.is_inference_mode_enabled()), weakref.ref(self)
        entry = self._entries.pop(key, None)
        if entry is None or not entry[1].matches(edge_index, edge_index.is_cpu or owner.layout != torch.strided):
            watch = weakref.ref(owner, lambda _: (alive := cache()) and alive._entries.pop(key, None))
            entry = watch, Snapshot(edge_index), {}
        self._entries[key] = entry
        if len(self._entries) > self.room:
            self._entries.popitem(last=False)
        return entry[2]


def cache_names(layer: Any) -> list[str]:
    kinds = Tensor, tuple, type(None)
    return [name for name, value in vars(layer).items() if "cache" in name and isinstance(value, kinds)]


def uncached(layer: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The stock layer, which neither reads nor keeps what `cached=True` would."""
    names = cache_names(layer) if getattr(layer, "cached", False) else []
    for name in names:
        setattr(layer, name, None)
    out = forward(layer, *args, **kwargs)
    for name in names:
        setattr(layer, name, None)
    return out
