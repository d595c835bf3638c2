"""Makes a model indifferent to the units of its inputs, and to columns that were constant in training."""

import torch
from torch import Tensor, nn

from graphadv.data.dataset import Dataset
from graphadv.loaders.base import pick
from graphadv.nn.features import Features, Standardised
from graphadv.settings import Settings

_SPREAD = 3.0  # the typical distance of a standardised row from the mean
_OUTLIER = 30  # times the usual size of a column's values
_SAMPLE_ROWS, _SAMPLE_VALUES = 4096, 1 << 24


class Standardiser(nn.Module):
    """(x − center) · scale.

    Each column is measured by those of its values that differ from its median. So columns of 0 and 1 keep
    their proportions, and a rare word does not outweigh a common one.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.center, self.scale = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(features))
        self.constants, self.origin, self.to_unit_size = (
            nn.Buffer(torch.empty(features), persistent=False) for _ in range(3)
        )
        self.register_load_state_dict_post_hook(Standardiser._derive)
        self._derive()

    def _derive(self, *_: object) -> None:
        """What every pass would otherwise compute from `center` and `scale`."""
        self.constants.copy_(self.center.sign() * (self.scale == 0))
        self.origin.copy_(self.constants - self.center * self.scale)
        self.to_unit_size.copy_(self.scale * (len(self.scale) ** 0.5 / _SPREAD))

    def fit(self, x: Tensor, rows: Tensor, centered: bool) -> None:
        """From the rows in the mask `rows`."""
        if not rows.any():
            return
        low, high = (bound.to(self.center) for bound in column_ranges(x, rows))
        values = sample(x, rows).to(self.center)
        middle = values[:512].sort(0)[0][min(len(values) - 1, 511) // 2] if centered else torch.zeros_like(low)
        values.sub_(middle)
        count = values.count_nonzero(0)
        limit = _OUTLIER * (values.abs().log_().nan_to_num_(neginf=0).sum(0) / count.clamp(min=1)).exp()
        values.div_(limit).clamp_(-1, 1)
        size = torch.linalg.vector_norm(values, dim=0) / count.clamp(min=1).sqrt()
        mean, varies = values.mean(0), high > low
        spread = torch.linalg.vector_norm(values.sub_(mean), dim=0)[count > 0] / size[count > 0]
        spread = (spread.square().sum() / len(values)).sqrt()
        scale = torch.where(spread > 0, _SPREAD / spread, 1) / torch.where(count > 0, size * limit, high - low)
        self.scale.copy_(torch.where(varies, scale, 0))
        self.center.copy_(torch.where(varies, (mean * limit + middle) * centered, low))
        self._derive()

    def forward(self, x: Features) -> Standardised:
        return Standardised(x, self.center, self.scale, self.constants, self.origin)


def seen_nodes(dataset: Dataset, settings: Settings) -> Tensor:
    """A mask of the nodes that training may see."""
    if dataset.node_ptr is not None:
        return _in_training_graphs(dataset, dataset.node_ptr)
    return torch.ones(dataset.nodes, dtype=torch.bool).index_fill_(0, dataset.split["test"], not settings.inductive)


def seen_edges(dataset: Dataset, settings: Settings) -> Tensor:
    if dataset.edge_ptr is not None:
        return _in_training_graphs(dataset, dataset.edge_ptr)
    ends = dataset.edge_index.cpu().clamp(0, dataset.nodes - 1)  # the loader names a bad id
    return seen_nodes(dataset, settings)[ends].all(0)


def _in_training_graphs(dataset: Dataset, ptr: Tensor) -> Tensor:
    trains = torch.zeros(len(ptr) - 1, dtype=torch.bool).index_fill_(0, dataset.split["train"], True)
    return trains.repeat_interleave(ptr.diff())


def weight_unit(dataset: Dataset, settings: Settings) -> float:
    """The median of the positive weights. A model with this unit takes it for 1, as heavy as its self-loops."""
    if (weight := dataset.edge_weight) is None:
        return 1.0
    weight = weight.detach().cpu()
    weight = weight[seen_edges(dataset, settings) & (weight > 0)] if weight.numel() else weight
    return float(weight.median()) if len(weight) else 1.0


def sample(x: Tensor, rows: Tensor) -> Tensor:
    """A dense copy of some of the rows in the mask, in random order."""
    ids = rows.nonzero()[:, 0]
    ids = ids[torch.randperm(len(ids))[: min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // x.shape[1], 64))]]
    return pick(x if x.layout == torch.strided else x.to_sparse_coo(), ids).to_dense()


def column_ranges(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each column, over the rows in the mask. `x` is not copied whole."""
    if x.layout == torch.strided:
        parts = (pick(x, ids) for ids in rows.nonzero()[:, 0].split(max((1 << 20) // x.shape[1], 1)))
        low, high = zip(*((part.amin(0), part.amax(0)) for part in parts), strict=True)
        return torch.stack(low).amin(0), torch.stack(high).amax(0)
    x = x.to_sparse_coo().coalesce()
    kept = rows.to(x.device)[x.indices()[0]]
    column, values = x.indices()[1, kept], x.values()[kept].double()
    has_zero = column.bincount(minlength=x.shape[1]) < int(rows.sum())
    far = torch.where(has_zero, 0, torch.inf).double()
    return far.scatter_reduce(0, column, values, "amin"), (-far).scatter_reduce(0, column, values, "amax")
