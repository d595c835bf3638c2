"""Which graphs of its data set a `DataLoader` goes through."""

from typing import Any

import torch
from torch.utils import data


def loaded_ids(loader: data.DataLoader[Any]) -> list[int]:
    """In ascending order. A sampler that draws at random stands for all that it can draw."""
    sampler: Any = loader.batch_sampler
    batched = sampler is not None and type(sampler) is not data.BatchSampler
    sampler = sampler if batched else getattr(sampler, "sampler", loader.sampler)
    if isinstance(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, data.RandomSampler | data.DistributedSampler):
        return list(range(len(getattr(sampler, "data_source", loader.dataset))))  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]):
        first, second = ({int(id_) for ids in sampler for id_ in (ids if batched else [ids])} for _ in range(2))
    if first != second:
        raise ValueError(
            f"the loader's sampler, a {type(sampler).__name__}, draws other graphs in each epoch; "
            "pass a data set for each part instead"
        )
    return sorted(first)
