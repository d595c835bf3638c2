"""Public data sets by name or folder, each through its own loader."""

import importlib
from pathlib import Path
from typing import Any

import torch

_PLANETOID = ("cora", "citeseer", "pubmed")


def named_dataset(source: str, root: Path) -> Any:
    """`source` is a data set's folder, or a name that its loader finds under `root` or downloads."""
    from torch_geometric.datasets import Planetoid, TUDataset

    if (folder := Path(source)).is_dir():
        source, root = folder.resolve().name, folder.resolve().parent
        if (
            not source.startswith("ogb")
            and not any((folder / "raw").glob("ind.*"))
            and not any((folder / "raw").glob("*_A.txt"))
        ):
            raise ValueError(f"{folder} is not a Planetoid, TU or OGB folder: there are no such files in its raw/")
    elif not source.replace("-", "").replace("_", "").isalnum():
        raise ValueError(f"{source} is neither a file, a folder nor a data set's name")
    if source.startswith("ogb"):
        return ogb_dataset(source.removesuffix("_pyg").replace("_", "-"), root)
    if source.lower() in _PLANETOID:
        return Planetoid(str(root), source)
    return TUDataset(str(root), source)


def ogb_dataset(name: str, root: Path) -> Any:
    """OGB's PyG data set, which it downloads if there is no folder for it yet.

    Given a folder with files missing, OGB's loader asks a question and then deletes the folder,
    whatever the answer. So it is only ever pointed at a whole folder, or at none.
    """
    from torch_geometric.data.data import Data, DataEdgeAttr, DataTensorAttr
    from torch_geometric.data.storage import GlobalStorage

    level = {"ogbn": "Node", "ogbg": "Graph"}.get(name[:4])
    if level is None:
        raise ValueError(f"{name} is not one of OGB's node (ogbn-) or graph (ogbg-) data sets")
    package = importlib.import_module(f"ogb.{level.lower()}proppred")

    class Guarded(getattr(package, f"Pyg{level}PropPredDataset")):  # type: ignore[misc]
        def download(self) -> None:
            if found and (missing := [path for path in self.raw_paths if not Path(path).exists()]):
                raise ValueError(f"{missing[0]} is missing; complete {self.root}, or move it away to download it")
            super().download()

    folders = [root / (name.replace("-", "_") + ending) for ending in ("_pyg", "")]
    found = next((folder for folder in folders if folder.exists()), None)
    if found and not (release := found / f"RELEASE_v{_version(package, name)}.txt").exists():
        raise ValueError(f"{release} is missing; complete {found}, or move it away to download it")
    with torch.serialization.safe_globals([Data, DataEdgeAttr, DataTensorAttr, GlobalStorage]):
        return Guarded(name, str(root))


def _version(package: Any, name: str) -> str:
    import pandas

    known = pandas.read_csv(Path(package.__file__).with_name("master.csv"), index_col=0)
    if name not in known:
        raise ValueError(f"OGB has no data set {name}; it has {', '.join(known)}")
    return str(known[name]["version"])
