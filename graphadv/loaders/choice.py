"""Which loader serves a run."""

from graphadv.data.dataset import Dataset
from graphadv.loaders.base import Loader
from graphadv.loaders.full import FullBatch
from graphadv.loaders.graphs import GraphBatches
from graphadv.loaders.sampled import Neighbourhoods, UsersLoader
from graphadv.nn.base import Model
from graphadv.settings import Settings
from graphadv.training.ranks import Ranks


def make_loader(dataset: Dataset, model: Model, settings: Settings, ranks: Ranks) -> Loader:
    kind: type[Loader] = FullBatch if settings.batch_size is None else Neighbourhoods
    kind = GraphBatches if dataset.graph_level else kind if settings.loader is None else UsersLoader
    return kind(dataset, model, settings, ranks)
