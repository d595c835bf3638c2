"""Files of format version 1, written by commit 7c1c046 with `train(data, hidden=7)`.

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
from graphadv import storage
from tests.helpers import assert_close, train

FOLDER = Path(__file__).with_name("version_1")
with np.load(FOLDER / "data.npz") as arrays:
    DATA = Data(**{name: torch.from_numpy(value) for name, value in arrays.items()})


def test_a_result_predicts_as_it_did(tmp_path):
    result = graphadv.load(FOLDER / "result.npz")
    assert_close(result.model(DATA.x, DATA.edge_index), DATA.logits)
    assert (result.settings["model"], result.settings["average"], len(result.history)) == ("gated", 0, 6)
    result.save(tmp_path / "again")
    assert_close(graphadv.load(tmp_path / "again").model(DATA.x, DATA.edge_index), DATA.logits)


def test_a_checkpoint_continues_under_the_defaults_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr("graphadv.training.checkpoint._WRITING_SHARE", 1.0)
    path, whole = shutil.copy(FOLDER / "checkpoint.npz", tmp_path), graphadv.load(FOLDER / "result.npz")
    assert len(storage.read(path, "checkpoint")["history"]) == 3
    with pytest.warns(UserWarning, match="interrupted after 4 epochs"):  # and so written in today's version
        train(DATA, hidden=7, checkpoint=path, callback=lambda _: signal.default_int_handler(signal.SIGINT, None))
    result = train(DATA, hidden=7, checkpoint=path)
    assert result.settings | {"checkpoint": None} == whole.settings
    assert result.history == [pytest.approx(record) for record in whole.history]
    assert_close(result.model(DATA.x, DATA.edge_index), DATA.logits)
