"""`Weighted`: node ids that carry their edges' weights through the plain PyTorch code of a layer.

Whatever the layer sums by such ids is weighted: its degrees, its softmaxes' denominators and its messages.
"""

from typing import Any

from torch import Tensor

from graphadv.swap.base import Scope, Unserved
from graphadv.swap.lazy import Lazy, mapped

# Operations that move ids about, that keep them in place, and that only read them.
_MOVES = {"__getitem__", "index_select", "view", "reshape", "expand", "expand_as", "unsqueeze", "squeeze", "flip"}
_MOVES |= {"cat", "stack", "unbind", "t", "transpose", "repeat", "contiguous", "clone", "flatten"}
_KEEPS = {"add", "sub", "add_", "sub_", "__iadd__", "__isub__", "long", "int", "to", "detach"}
_READS = {"__getitem__", "__setitem__", "index_select", "gather", "embedding", "max", "min", "ones_like", "zeros_like"}
_READS |= {"eq", "ne", "lt", "le", "gt", "ge", "__eq__", "__ne__"}
_SUMS = {"scatter_add", "scatter_add_", "index_add", "index_add_"}


class Weighted(Lazy):
    def __init__(self, scope: Scope, ids: Tensor, weight: Tensor) -> None:
        super().__init__(scope, tuple(ids.shape), ids.dtype, ids.device)
        self.ids, self.weight = ids, weight.expand(ids.shape)

    def release(self) -> Tensor:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Lazy) and kind is not Weighted for kind in types):
            return NotImplemented
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if isinstance(args[0], (tuple, list)) else [args[0]]
        subject = next((item for item in first if isinstance(item, Weighted)), None)
        plain, options = ids_of(args), ids_of(kwargs)
        if subject is not None and name in _MOVES:
            ids, weight = func(*plain, **options), func(mapped(subject.weights_of, args[0]), *plain[1:], **options)
            if isinstance(ids, Tensor):
                return Weighted(subject.scope, ids, weight)
            return tuple(Weighted(subject.scope, *pair) for pair in zip(ids, weight, strict=True))
        if subject is not None and name in _KEEPS:
            return Weighted(subject.scope, func(*plain, **options), subject.weight)
        if name in _SUMS and len(args) == 4 and isinstance(args[2], Weighted) and subject is None:
            (_, dim, index, values), index.scope.weights_used = args, True
            weight = index.weight if "scatter" in name else along(index.weight, dim, values.dim())
            weight = weight if values.is_floating_point() else weight.round()
            return func(*plain[:3], values * weight.to(values.dtype), **options)
        if name == "scatter_reduce_" and kwargs.get("reduce") == "amax" and not args[3].requires_grad:
            return func(*plain, **options)  # the shift of a softmax, which changes nothing
        if name == "bincount" and subject is not None and len(args) == 1 and "weights" not in kwargs:
            return func(*plain, subject.weight, **options)
        if name in _READS or name.startswith("new_") or (name == "__get__" and not isinstance(func(*plain), Tensor)):
            return func(*plain, **options)
        raise Unserved(f"edge weights cannot follow its use of {name} on the edges")

    def weights_of(self, ids: Tensor) -> Tensor:
        """Ids that the layer joins to these, such as those of loops, count once."""
        return ids.weight if isinstance(ids, Weighted) else self.weight.new_ones(ids.shape)


def ids_of(value: Any) -> Any:
    return mapped(lambda item: item.ids if isinstance(item, Weighted) else item, value)


def along(values: Tensor, dim: int, dims: int) -> Tensor:
    """A vector, shaped to multiply a tensor of `dims` dimensions along `dim`."""
    return values.view(-1, *[1] * (dims - dim % dims - 1))
