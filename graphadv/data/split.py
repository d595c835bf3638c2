"""The training, validation and test rows, from masks, from ids or from a seeded draw."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

PARTS = ("train", "valid", "test")
MASKS = {"train_mask": "train", "val_mask": "valid", "valid_mask": "valid", "test_mask": "test"}


def named_split(given: Any, source: Any, rows: int, fold: int) -> dict[str, Tensor]:
    """Sorted ids for each part: the `split` argument if there is one, else the masks of `source`, else nothing."""
    if given is None:
        named = {name: (part, getattr(source, name, None)) for name, part in MASKS.items()}
    elif not isinstance(given, Mapping) or not set(given) <= {*PARTS, "val"}:
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise ValueError(f"split must be a dict with the keys {PARTS}, not {found}")
    else:
        named = {f"split[{key!r}]": ("valid" if key == "val" else key, ids) for key, ids in given.items()}
    named = {name: entry for name, entry in named.items() if entry[1] is not None}
    if not named:
        return {}
    masks = {name: _mask(name, value, rows, fold) for name, (_, value) in named.items()}
    for (one, first), (other, second) in combinations(masks.items(), 2):
        if named[one][0] != named[other][0] and (shared := (first & second).nonzero()).numel():
            raise ValueError(f"{one} and {other} overlap in {len(shared)} rows, such as {int(shared[0])}")
    split = {part: torch.empty(0, dtype=torch.long) for part in PARTS}
    split |= {named[name][0]: mask.nonzero()[:, 0] for name, mask in masks.items()}
    return split


def drawn_split(labelled: Tensor, seed: int) -> dict[str, Tensor]:
    ids = labelled.nonzero()[:, 0]
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))]
    cuts = [max(round(fraction * len(ids)), 1) for fraction in (0.6, 0.8)]
    return {part: ids.sort().values for part, ids in zip(PARTS, ids.tensor_split(cuts), strict=True)}


def _mask(name: str, value: Any, rows: int, fold: int) -> Tensor:
    try:
        value = torch.as_tensor(value.to_numpy() if hasattr(value, "to_numpy") else value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be a mask or ids, not {type(value).__name__}") from None
    # Ids do not repeat, so more than two zeros and ones are a mask, whatever their type.
    long_enough = value.numel() > 2 or (name.endswith("_mask") and value.shape == (rows,))
    flags = long_enough and bool(((value == 0) | (value == 1)).all())
    if value.dtype == torch.bool or flags:
        if value.dim() not in (1, 2) or len(value) != rows:
            raise ValueError(f"{name} must have {rows} rows, not shape {tuple(value.shape)}")
        if value.dim() == 2 and fold >= value.shape[1]:
            raise ValueError(f"fold={fold}, but {name} has {value.shape[1]} columns")
        return (value if value.dim() == 1 else value[:, fold]).bool()
    if value.dim() != 1 or (value.is_floating_point() and len(value)):
        raise ValueError(f"{name} must be a mask or integer ids, not {value.dtype} {tuple(value.shape)}")
    value = value.long()
    if len(wrong := value[(value < 0) | (value >= rows)]):
        raise ValueError(f"{name} has id {int(wrong[0])}, but ids must be in [0, {rows})")
    return torch.zeros(rows, dtype=torch.bool).index_fill_(0, value, True)
