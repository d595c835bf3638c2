"""Files of earlier format versions, written with `train(data, hidden=7)`: 1 by commit 7c1c046, 2 by fa66ab9
and 3 by 9e89247.

The result is of the whole run and the checkpoint of its first three epochs. `data.npz` has the
generated graph, and the logits that the result gave on it.
"""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import graphadv
from graphadv.storage import archive
from tests.helpers import assert_close, train


@pytest.fixture(params=["1", "2", "3"])
def folder(request):
    return Path(__file__).with_name("stored") / request.param


@pytest.fixture
def data(folder):
    with np.load(folder / "data.npz") as arrays:
        return Data(**{name: torch.from_numpy(value) for name, value in arrays.items()})


def test_a_result_predicts_as_it_did(folder, data, tmp_path):
    result = graphadv.load(folder / "result.npz")
    logits = result.model(data.x, data.edge_index)
    last_bits = 2 * torch.finfo(torch.float32).eps * float(data.logits.abs().max())  # which differ between CPUs
    torch.testing.assert_close(logits, data.logits, rtol=0, atol=last_bits)
    used = [result.settings[name] for name in ("model", "average", "distil", "ramp")]
    assert used == {"1": ["gated", 0, 0, False], "2": ["gpr", 0.95, 0, False], "3": ["gpr", 0.95, 1, True]}[folder.name]
    assert len(result.history) == 6
    result.save(tmp_path / "again")
    assert torch.equal(graphadv.load(tmp_path / "again").model(data.x, data.edge_index), logits)


def test_a_checkpoint_continues_under_the_defaults_that_it_began_with(folder, data, tmp_path, monkeypatch):
    monkeypatch.setattr("graphadv.storage.checkpoint._WRITING_SHARE", 1.0)
    path, whole = shutil.copy(folder / "checkpoint.npz", tmp_path), graphadv.load(folder / "result.npz")
    assert len(archive.read(path, "checkpoint")["history"]) == 3
    with pytest.warns(UserWarning, match="interrupted after 4 epochs"):  # and so written in today's version
        train(data, hidden=7, checkpoint=path, callback=lambda _: signal.default_int_handler(signal.SIGINT, None))
    result = train(data, hidden=7, checkpoint=path)
    assert result.settings | {"checkpoint": None} == whole.settings
    assert result.history == [pytest.approx(record) for record in whole.history]
    assert_close(result.model(data.x, data.edge_index), data.logits, torch.float32)  # sums depend on the threads
