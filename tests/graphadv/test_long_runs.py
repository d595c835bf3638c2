import gc
import signal
import weakref

import pytest
import torch
import torch_geometric.nn as pyg

from graphadv.data.synthetic import planted_graph
from graphadv.loaders.full import FullBatch
from graphadv.settings import Settings
from graphadv.train import prepare
from tests.helpers import changed, run_python, train

DATA = planted_graph(200, features=7, classes=3)


@pytest.fixture(autouse=True)
def every_epoch_is_written(monkeypatch):
    monkeypatch.setattr("graphadv.storage.checkpoint._WRITING_SHARE", 1.0)


def interrupt_after(epoch):
    return lambda record: record["epoch"] == epoch and signal.default_int_handler(signal.SIGINT, None)


def assert_same_run(one, other):
    assert (one.history, one.metrics, one.best_epoch) == (other.history, other.metrics, other.best_epoch)
    assert all(map(torch.equal, one.model.state_dict().values(), other.model.state_dict().values()))


@pytest.mark.parametrize(
    "settings", [{}, {"model": "gcn", "batch_norm": True, "batch_size": 8, "schedule": "cosine"}], ids=str
)
def test_ctrl_c_keeps_the_best_model_and_the_run_resumes_bit_for_bit(tmp_path, settings):
    whole, seen = train(DATA, **settings), []
    with pytest.warns(UserWarning, match="interrupted after 3 epochs"):
        part = train(DATA, checkpoint=tmp_path / "run", callback=interrupt_after(2), **settings)
    assert (part.interrupted, part.history) == (True, whole.history[:3])
    assert part.metrics["valid"] == part.history[part.best_epoch]["valid"]
    assert_same_run(train(DATA, checkpoint=tmp_path / "run", callback=seen.append, **settings), whole)
    assert seen == whole.history[3:]


def test_a_run_killed_in_the_middle_of_a_write_resumes(tmp_path):
    code = """
        import itertools, os, signal, sys, numpy
        import graphadv.storage.checkpoint
        from graphadv.data.synthetic import planted_graph
        from tests.helpers import train
        graphadv.storage.checkpoint._WRITING_SHARE, write, count = 1.0, numpy.savez, itertools.count()
        def dying(file, **arrays):
            write(file, **arrays)
            if next(count) == 3:
                file.truncate(file.tell() // 2)
                print("killed while writing", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
        numpy.savez = dying
        train(planted_graph(200, features=7, classes=3), checkpoint=sys.argv[1])
        """
    with pytest.raises(AssertionError, match="killed while writing"):
        run_python(code, tmp_path / "run")
    seen = []
    assert_same_run(train(DATA, checkpoint=tmp_path / "run", callback=seen.append), train(DATA))
    assert [record["epoch"] for record in seen] == [3, 4, 5]


def test_a_damaged_or_foreign_checkpoint_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run"
    train(DATA, checkpoint=path).save(tmp_path / "result")
    good = path.read_bytes()
    for content, data, settings, message in [
        (good, DATA, {"eps": 0.1}, "eps=0.3, not 0.1"),
        (good, changed(DATA, x=lambda x: x + 1), {}, "other data"),
        (good, changed(DATA, val_mask=DATA.test_mask, test_mask=DATA.val_mask), {}, "other data"),
        (good[:-100], DATA, {}, "damaged"),
        ((tmp_path / "result").read_bytes(), DATA, {}, "a graphadv result, not a checkpoint"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"run .*{message}"):
            train(data, checkpoint=path, **settings)
        assert path.read_bytes() == content


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(7, 3)

    def forward(self, x, edge_index):
        return self.conv(x.relu(), edge_index)


def test_a_checkpoint_of_another_module_is_refused(tmp_path):
    path = tmp_path / "run"
    whole = train(DATA, model=pyg.GraphSAGE(7, 7, 2, 3), checkpoint=path)
    assert_same_run(train(DATA, model=pyg.GraphSAGE(7, 7, 2, 3), checkpoint=path, callback=pytest.fail), whole)
    for options, name in [({"aggr": "sum"}, "aggr"), ({"act": "tanh"}, "act.class"), ({"dropout": 0.8}, "dropout.p")]:
        with pytest.raises(ValueError, match=f"from a run with model.*{name}="):
            train(DATA, model=pyg.GraphSAGE(7, 7, 2, 3, **options), checkpoint=path)
    train(DATA, model=Net(), checkpoint=tmp_path / "own")
    edited = type("Net", (Net,), {"forward": lambda self, x, edge_index: self.conv(x.tanh(), edge_index)})
    with pytest.raises(ValueError, match=r"model\.forward=.*relu.*tanh"):
        train(DATA, model=edited(), checkpoint=tmp_path / "own")


def test_a_checkpoint_that_cannot_be_written_costs_no_epoch(tmp_path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError("no space left")

    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be used"):
        train(DATA, checkpoint=tmp_path / "file" / "run", callback=pytest.fail)
    monkeypatch.setattr("numpy.savez", disk_full)
    with pytest.warns(UserWarning, match="could not be written.*no space left"):
        assert_same_run(train(DATA, checkpoint=tmp_path / "run"), train(DATA))


def test_a_trial_frees_its_graph_before_the_next_run_is_set_up(monkeypatch):
    """At once, and not when the garbage collector next runs."""
    graphs, alive = [], []

    def make_loader(*arguments):
        alive.append(sum(graph() is not None for graph in graphs))
        loader = FullBatch(*arguments)
        graphs.append(weakref.ref(loader.training.adjacency.graph))
        return loader

    monkeypatch.setattr("graphadv.train.make_loader", make_loader)
    gc.disable()
    try:
        prepare(planted_graph(60, features=7), None, Settings(hidden=16, progress=False, device="cpu"))
    finally:
        gc.enable()
    assert len(alive) >= 3 and not any(alive)
