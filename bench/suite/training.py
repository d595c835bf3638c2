"""An inner step, an epoch, a whole run, the parts of the method, and scaling."""

from functools import partial
from typing import ClassVar

import torch

import graphadv
from bench import scale
from bench.speed import interfaces
from bench.speed.epochs import epochs_of, recipe, started
from bench.speed.graphs import graph, molecules, tiny
from bench.suite.job import Measured
from graphadv.adversary.inner import maximise

PARTS = interfaces.PARTS | {"every pair": {"candidates": "all"}}


class InnerStep(Measured):
    def setup(self) -> None:
        run = started(graph("arxiv"), **recipe() | {"steps": 1})
        view = next(run.loader.steps(torch.Generator())).graph.view()
        self.warm(run.loader.autocast()(partial(maximise, run.model, view, torch.sum, run.settings, 0)))


class ArxivEpoch(Measured):
    param_names: ClassVar = ["precision"]
    params: ClassVar = ["auto", "full"]

    def setup(self, precision: str) -> None:
        self.warm(epochs_of(started(graph("arxiv"), **recipe(), precision=precision)))


class PubmedEpoch(Measured):
    param_names: ClassVar = ["part"]
    params: ClassVar = list(PARTS)[: 1 if tiny() else None]

    def setup(self, part: str) -> None:
        self.warm(epochs_of(started(graph("pubmed"), **PARTS[part])))


class MoleculeEpoch(Measured):
    def setup(self) -> None:
        graphs = molecules()
        self.warm(epochs_of(started(graphs, {"train": range(10, len(graphs)), "valid": range(10)})))


class WholeRun(Measured):
    param_names: ClassVar = ["graph"]
    params: ClassVar = ["cora"] if tiny() else ["cora", "pubmed"]

    def setup(self, name: str) -> None:
        self.warm(partial(graphadv.train_fast, graph(name), progress=False, epochs=4 if tiny() else None))


class Evaluate(Measured):
    def setup(self) -> None:
        model = graphadv.train_fast(graph("arxiv"), epochs=1, progress=False).model
        self.warm(partial(graphadv.evaluate, model, graph("arxiv"), ["random", "dice"], [0.25]))


class Interfaces(Measured):
    param_names: ClassVar = ["call", "graph"]
    params: ClassVar = [["Adversary"], ["tiny"]] if tiny() else [list(interfaces.CASES), list(interfaces.SIZES)]

    def setup(self, case: str, size: str) -> None:
        self.warm(interfaces.job(case, size))


class Scaling(Measured):
    """A default epoch, against multiples of arxiv's edges."""

    param_names: ClassVar = ["size"]
    params: ClassVar = ["1x"] if tiny() else ["1x", "10x", "50x"]
    repeat = number = rounds = 1

    def setup(self, size: str) -> None:
        self.warm(epochs_of(started(scale.generated(*((200, 900) if tiny() else scale.SIZES[size])), batch_size=None)))
