"""The real graphs, from the folder that GRAPHADV_DATA names, and generated ones."""

import io
import json
import os
import shutil
import sys
import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid, TUDataset
from torch_geometric.utils import grid, remove_self_loops, scatter

from graphadv.data.named import ogb_dataset
from graphadv.data.npz import edges_from_pairs, read_npz, undirected_edges, with_split
from graphadv.data.reading import edges_of

_PARTS = ("train", "val", "test")


def root() -> Path:
    folder = Path(os.environ.get("GRAPHADV_DATA", ""))
    if not (folder / "graphs").is_dir():
        raise FileNotFoundError("set GRAPHADV_DATA to the folder of real graphs (see docs/formats.md)")
    return folder


def drawn_split(data: Data, train: int = 10, valid: int = 10) -> Data:
    """In percent. By default 10% / 10% / 80%, as in Pro-GNN's splits."""
    order = torch.randperm(len(data.y), generator=torch.Generator().manual_seed(0))
    return with_split(data, *order.tensor_split([len(order) * train // 100, len(order) * (train + valid) // 100]))


def minesweeper(side: int = 100) -> Data:
    """Generated as Platonov et al. (2023) describe: a fifth of a grid's cells are mines, and half show their count."""
    generator = torch.Generator().manual_seed(0)
    edge_index = remove_self_loops(grid(side, side)[0])[0]
    y, hidden = (torch.rand(2, side * side, generator=generator) < torch.tensor([[0.2], [0.5]])).long()
    count = torch.zeros_like(y).index_add_(0, edge_index[1], y[edge_index[0]])
    x = torch.nn.functional.one_hot((count + 1) * (1 - hidden)).float()
    return drawn_split(Data(x=x, edge_index=edge_index, y=y), 50, 25)


def prognn(name: str, nettack: bool = False) -> Data:
    """The largest component with Pro-GNN's split, or with the split of its Nettack targets."""
    folder = root() / "deeprobust"
    data = read_npz(folder / f"{name}.npz", largest_component=True)
    split = json.loads((folder / f"{name}_{'nettacked_nodes' if nettack else 'prognn_splits'}.json").read_text())
    return with_split(data, *(split[f"idx_{part}"] for part in _PARTS))


def nettack_targets(name: str) -> list[int]:
    return json.loads((root() / "deeprobust" / f"{name}_nettacked_nodes.json").read_text())["attacked_test_nodes"]


def attacked(name: str, attack: str, level: float) -> Tensor:
    return undirected_edges(sp.load_npz(root() / "deeprobust" / f"{name}_{attack}_adj_{level}.npz"))


def _arxiv() -> Data:
    """Real edges and labels. The features are not available: these 128 are noise plus a class mean."""
    data, generator = (read_npz(root() / "graphs/ogbn_arxiv/adj_full.npz"), torch.Generator().manual_seed(0))
    data.x = torch.randn(len(data.y), 128, generator=generator)
    data.x.add_(torch.randn(40, 128, generator=generator)[data.y], alpha=0.15)
    return data


def _arxiv_as_shipped() -> Data:
    """Each citation points one way, from the citing paper."""
    return _arxiv().update({"edge_index": edges_of(sp.load_npz(root() / "graphs/ogbn_arxiv/adj_full.npz"))[0]})


def _first_fold(data: Data) -> Data:
    return with_split(data, *(data[f"{part}_mask"][:, 0].nonzero()[:, 0] for part in _PARTS))


def _github() -> Data:
    with zipfile.ZipFile(root() / "graphs" / "github" / "git_web_ml.zip") as archive:
        edges, features, labels = (
            archive.read(next(name for name in archive.namelist() if name.endswith(ending))).decode()
            for ending in ("edges.csv", "features.json", "target.csv")
        )
    y = torch.tensor([int(line.rsplit(",", 1)[1]) for line in labels.splitlines()[1:]])
    pairs = np.loadtxt(io.StringIO(edges), int, delimiter=",", skiprows=1)
    x = torch.zeros(len(y), 4005)
    x[
        tuple(torch.tensor([(int(node), word) for node, words in json.loads(features).items() for word in words]).t())
    ] = 1
    return drawn_split(Data(x=x, edge_index=edges_from_pairs(pairs, len(y)), y=y))


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def scratch_copy(kind: str, name: str) -> str:
    """PyG's and OGB's loaders write beside their input, so they get a copy of it."""
    folder = Path(_scratch().name) / name
    shutil.copytree(root() / kind / name, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for directory in (folder, *filter(Path.is_dir, folder.rglob("*"))):
        directory.chmod(0o755)
    return _scratch().name


def _numbers(data: Data) -> Data:
    """Three generated labels: a linear function of a node's features, that of its neighbours', and their product."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.linalg.eigh(torch.cov(data.x.t()))[1][:, -16:]
    own, other = (data.x @ directions @ torch.randn(16, 2, generator=generator)).t()
    around = scatter(other[data.edge_index[0]], data.edge_index[1], dim_size=len(own), reduce="mean")
    own, around = ((each - each.mean()) / each.std() for each in (own, around))
    y = torch.stack([own + around, around, own * around], 1)
    return data.update({"y": y + 0.3 * torch.randn(y.shape, generator=generator)})


def _several_labels(data: Data) -> Data:
    """A node has its own class, and each one that a third of its neighbours have."""
    y = torch.nn.functional.one_hot(data.y).float()
    around = scatter(y[data.edge_index[0]], data.edge_index[1], dim_size=len(y), reduce="mean")
    return data.update({"y": (y + around >= 1 / 3).float()})


VARIANTS: dict[str, Any] = {
    "10%": drawn_split,
    "60%": partial(drawn_split, train=60, valid=20),
    "regression": _numbers,
    "multi-label": _several_labels,
}


def node_task(name: str) -> Data:
    """A name may end in one of `VARIANTS`."""
    base, _, variant = name.rpartition(" ")
    if base:
        return VARIANTS[variant](node_task(base))
    if name in ("cora", "citeseer", "pubmed", "polblogs"):
        return prognn(name)
    if name in ("Cora", "CiteSeer", "PubMed"):
        return Planetoid(scratch_copy("planetoid", name), name)[0]
    if name in ("amazon_computers", "coauthor_physics"):
        return drawn_split(read_npz(root() / "graphs" / name / f"{name}.npz"))
    if name in ("tolokers", "squirrel_filtered"):
        return _first_fold(read_npz(root() / "graphs" / name / f"{name}.npz"))
    return {"arxiv": _arxiv, "arxiv-directed": _arxiv_as_shipped, "github": _github, "minesweeper": minesweeper}[name]()


def graph_task(name: str) -> Any:
    if not name.startswith("ogbg"):
        return TUDataset(scratch_copy("tu", name), name)
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    return ogb_dataset(name, Path(scratch_copy("ogb", name.replace("-", "_"))))
