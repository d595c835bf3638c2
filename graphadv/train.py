"""`train_fast`, and the outer loop of Algorithm 1."""

import inspect
import math
import warnings
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from graphadv.data.dataset import Dataset
from graphadv.data.edge_data import for_model
from graphadv.data.reading import read
from graphadv.loaders.base import Step
from graphadv.loaders.choice import make_loader
from graphadv.presets import with_model
from graphadv.registry import OBJECTIVES, part
from graphadv.settings import Settings
from graphadv.storage.checkpoint import Checkpoint
from graphadv.storage.result import Result, record_of
from graphadv.torch_private import copied_state
from graphadv.training import ranks
from graphadv.training.average import Average
from graphadv.training.devices import choose_device, own_random_state, seed_torch
from graphadv.training.optimizer import Ramp, make_optimizer, make_scheduler
from graphadv.training.race import race
from graphadv.training.scoring import Scorer
from graphadv_kernels.runtime.noise import noise_key


def train_fast(data: Any, *, split: Any = None, **settings: Any) -> Result:
    """Train a GNN with an adversary on its edge weights, and keep the epoch that validates best.

    `data` is a PyG `Data` for node tasks, or a data set of graphs, or a dict of data sets or
    loaders under "train", "valid" and "test". `split` is a dict of ids or masks under those keys;
    without it the data's own masks are used, or else a seeded split is drawn. The settings are
    those of `graphadv.settings.Settings`. The data and the caller's random state are not changed.
    """
    if hasattr(data, "collate_fn") and hasattr(data, "data"):  # a PyG loader of one graph's nodes
        data, settings = data.data, settings | {"loader": data}
    given = Settings.of(settings)
    with own_random_state(choose_device(given.device), given.seed), torch.inference_mode(False), torch.enable_grad():
        return prepare(data, split, given).train()


def prepare(data: Any, split: Any, given: Settings) -> "Trainer":
    """Check everything, choose the model, and set its run up."""
    given = replace(given, device=choose_device(given.device))
    world, dataset = ranks.join(given.device), read(data, split, given)
    if dataset.edge_attr is not None:
        dataset = for_model(dataset, with_model(given, dataset).model_type.reads_edge_attr(dataset, given.model))
    checkpoint = Checkpoint(given, dataset, world)

    def trainer(settings: Settings) -> Trainer:
        return Trainer(dataset, settings, world, Checkpoint(settings, dataset, world))

    return Trainer(dataset, race(checkpoint.settings, dataset, world, trainer), world, checkpoint)


class Trainer:
    def __init__(self, dataset: Dataset, settings: Settings, world: ranks.Ranks, checkpoint: Checkpoint) -> None:
        self.settings, self.ranks, self.checkpoint = settings, world, checkpoint
        self.model = settings.model_type.create(dataset, settings, checkpoint.config(settings))
        self.loader = make_loader(dataset, self.model, settings, world)
        self.model.fit(self.loader)
        world.broadcast(self.model)
        self.average = Average(self.model, settings.average)
        self.optimizer = make_optimizer(self.model, settings)
        self.history, self.best = checkpoint.resume(self.model, self.average, self.optimizer)
        self.scheduler = make_scheduler(self.optimizer, settings, len(self.history))
        self.objective = part(OBJECTIVES[settings.objective])(self.model, self.average.model, settings)
        self.scorer, self.ramp = Scorer(self.loader), Ramp(settings)

    def gradients(self, step: Step, lam: float) -> Tensor:
        """One update of Algorithm 1, up to the optimiser's step."""
        graph, task_loss = step.graph, self.scorer.loss_of(step)
        self.optimizer.zero_grad()
        with self.loader.autocast():
            if lam == 0:
                loss = self.model.supervised(task_loss, graph.view())  # ℓ(F(G), y)
            else:
                # G′ ← K projected sign steps
                attack = self.objective.attack(graph, task_loss, self.loader.take_prediction())
                loss = self.objective.loss(attack, graph, task_loss, lam)  # ℓ(F(G), y) + λ · ℓ(F(G), F(G′))
        loss.backward()
        return self.ranks.average(self.model, loss.detach(), step.weight)

    def epoch(self, epoch: int) -> dict[str, float]:
        losses: list[Any] = []
        for step in self.loader.steps(self._seed(epoch), unlabelled=self.ramp.lam(epoch) != 0):
            losses.append(self.optimizer.step(partial(self.gradients, step, self.ramp.lam(epoch))))  # type: ignore[arg-type]
            self.average.update()
        self.scheduler.step()
        return self._validate(epoch, losses)

    def train(self) -> Result:
        interrupted, epochs, first = False, self.settings.epochs, self.ranks.rank == 0
        with tqdm(
            total=epochs, initial=len(self.history), unit="epoch", disable=not (self.settings.progress and first)
        ) as bar:
            try:
                for epoch in range(len(self.history), epochs):
                    record = self.epoch(epoch)
                    self.checkpoint.save(self.model, self.average, self.optimizer, self.history, self.best)
                    bar.set_postfix({k: f"{v:.4f}" for k, v in record.items() if k != "epoch"}, refresh=False)
                    bar.update()
                    if self.settings.callback is not None and first:
                        self.settings.callback(dict(record))
            except KeyboardInterrupt:
                if not self.history or self.ranks.size > 1:
                    raise
                interrupted = True
                warnings.warn(f"interrupted after {len(self.history)} epochs; keeping the best so far", stacklevel=3)
        return self._result(interrupted)

    def trial(self) -> Tensor:
        """Train in silence, and give the best epoch's outputs for the validation labels."""
        for epoch in range(self.settings.epochs):
            self.epoch(epoch)
        self.model.eval().load_state_dict(self.best["state"])
        return self.model.output(self.scorer.outputs(["valid"], final=False)["valid"]).cpu()

    def _seed(self, epoch: int) -> torch.Generator:
        """An epoch's noise depends on the seed, the epoch and the rank alone, so runs can resume."""
        own = noise_key(self.settings.seed, epoch, self.ranks.rank)
        seed_torch(self.settings.device, own)
        self.objective.calls = own << 24
        return torch.Generator().manual_seed(noise_key(self.settings.seed, epoch))

    def _validate(self, epoch: int, losses: list[Tensor]) -> dict[str, float]:
        """Keep the epoch that validates best. Clean accuracy peaks before robustness, so early ones need a lead."""
        if not losses:
            raise ValueError(f"loader gave no batch in epoch {epoch}; it must be iterable again and again")
        self.ranks.broadcast(self.model)  # each has had batch statistics of its own
        with self.loader.autocast():
            record = {"epoch": epoch} | self.scorer.validate(self.average.model, losses)
        if not math.isfinite(loss := record["loss"] + record.get("valid_loss", 0)):
            untrained = epoch == 0 and not math.isfinite(record["loss"])
            advice = "check the model" if untrained else f"lower lr={self.settings.lr}"
            raise FloatingPointError(f"the loss is {loss} in epoch {epoch}: {advice}, or scale x and y down")

        def merit(record: dict[str, float]) -> list[float]:
            return self.scorer.merit(record, early=record["epoch"] < self.ramp.settled)

        if not self.history or merit(record) > merit(self.history[self.best["epoch"]]):
            self.best = {"epoch": epoch, "state": copied_state(self.average.model)}
        self.history.append(record)
        return record

    def _result(self, interrupted: bool) -> Result:
        kept, settled = self.best["epoch"], self.ramp.settled
        self.optimizer.zero_grad()
        self.model.eval().load_state_dict(self.best["state"])
        self.ranks.broadcast(self.model)
        if kept < settled < len(self.history):
            warnings.warn(
                f"epoch {kept} is kept, as it validates far better than all from {settled} on; "
                "it has had little or no adversarial training",
                stacklevel=4,
            )
        self.objective.finish(self.scorer)
        used = self.settings.describe()
        self.model.record = record_of(self.loader.dataset, used)
        return Result(self.model, self.scorer.final(), used["metric"], kept, self.history, used, interrupted)


_own = list(inspect.signature(train_fast).parameters.values())[:-1]
train_fast.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    _own + [inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default) for f in fields(Settings)]
)
