"""What a model's layers remember of the edge tensors that they saw last."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.memo import Snapshot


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
        if entry is None or not entry[1].matches(edge_index):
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
