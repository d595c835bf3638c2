import zipfile

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg

import graphadv
from graphadv.data.synthetic import planted_graph
from graphadv.storage import archive
from tests.helpers import changed, train

DATA = planted_graph(100, features=7, classes=3)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (DATA, {"undirected": True}),
        (changed(DATA, x=torch.Tensor.double), {"model": "gcn", "batch_norm": True, "epochs": np.int64(3)}),
        (DATA, {"model": "gated"}),
        (changed(DATA, x=None), {}),
        (changed(DATA, y=100 * DATA.x[:, 0]), {}),
        (DATA, {"loss": "contrastive"}),
    ],
)
def test_round_trip(tmp_path, data, settings):
    result, state = train(data, **settings), torch.get_rng_state()
    result.save(tmp_path / "new" / "model")
    loaded = graphadv.load(tmp_path / "new" / "model")
    assert torch.equal(torch.get_rng_state(), state)
    assert vars(loaded) | {"model": None} == vars(result) | {"model": None}
    assert all(torch.equal(ids, loaded.split[part]) for part, ids in result.split.items())
    inputs = data.x, data.edge_index[:, ::2]
    assert torch.equal(loaded.model(*inputs), result.model(*inputs))


def test_own_module_is_loaded_into_the_one_given(tmp_path):
    result, path = train(DATA, model=pyg.GCN(7, 7, 2, 3)), tmp_path / "model"
    result.save(path)
    with pytest.raises(ValueError, match="your own <GCN>"):
        graphadv.load(path)
    with pytest.raises(ValueError, match="does not match"):
        graphadv.load(path, pyg.GCN(7, 5, 2, 3))
    loaded = graphadv.load(path, pyg.GCN(7, 7, 2, 3))
    assert torch.equal(loaded.model(DATA.x, DATA.edge_index), result.model(DATA.x, DATA.edge_index))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    result, path = train(DATA), tmp_path / "model"
    result.save(path)
    before = path.read_bytes()

    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="no space"):
        result.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_damaged_foreign_and_newer_files_are_refused(tmp_path, monkeypatch):
    result, path = train(DATA), tmp_path / "model"
    result.save(path)
    good = path.read_bytes()
    with zipfile.ZipFile(path) as zipped:
        at = max(zipped.infolist()[1:], key=lambda member: member.file_size).header_offset + 300
    for damaged in (b"", good[: len(good) // 2], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="model is damaged"):
            graphadv.load(path)
    with path.open("wb") as file:
        np.savez(file, header=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        graphadv.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 99)
        result.save(path)
    with pytest.raises(ValueError, match="format version 99"):
        graphadv.load(path)
