"""The outer loop of Algorithm 1."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from graphadv.adversary import Adversary
from graphadv.feeds.base import Batch, Feed, pick
from graphadv.models.gpr import GPR
from graphadv.models.hosted import Hosted
from graphadv.result import Result
from graphadv.training.average import Average
from graphadv.training.checkpoint import Checkpoint
from graphadv.training.scoring import Scorer
from graphadv.training.setup import make_optimizer
from graphadv_kernels.runtime.noise import noise_key


class Run:
    def __init__(self, feed: Feed, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.feed, self.network, self.settings, self.ranks = (feed, feed.network, feed.settings, feed.ranks)
        assert self.settings.epochs is not None and self.settings.warmup is not None
        self.epochs, self.warmup = self.settings.epochs, self.settings.warmup
        third = (self.epochs - self.warmup) // 3
        self.ramp = third if self.settings.ramp else 0
        self.settled = self.warmup + self.ramp + third if self.settings.lam else 0
        self.scorer = Scorer(feed)
        self.adversary = Adversary(self.network)
        self._rehearse()
        self._fit_prior()
        self.average = Average(self.network, self.settings.average or 0.0)
        self.adversary.teacher = self.average.applied
        self.optimizer = make_optimizer(self.network, self.settings)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.synchronised = self.ranks.synchronised(self.network)
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Any] | None = None

    def train(self) -> Result:
        self.checkpoint.resume(self)
        interrupted = False
        quiet = not self.settings.progress or self.ranks.rank > 0
        with tqdm(total=self.epochs, initial=len(self.history), unit="epoch", disable=quiet) as bar:
            try:
                for epoch in range(len(self.history), self.epochs):
                    record = self.epoch(epoch)
                    self.checkpoint.save(self, last=epoch == self.epochs - 1)
                    bar.set_postfix({k: f"{v:.4f}" for k, v in record.items() if k != "epoch"}, refresh=False)
                    bar.update()
                    if self.settings.callback is not None and self.ranks.rank == 0:
                        self.settings.callback(dict(record))
            except KeyboardInterrupt:
                if self.best is None or self.ranks.size > 1:
                    raise
                interrupted = True
                warnings.warn(f"interrupted after {len(self.history)} epochs; keeping the best so far", stacklevel=3)
        return self._result(interrupted)

    def epoch(self, epoch: int) -> dict[str, float]:
        """One pass of updates, then validation."""
        if self.settings.schedule == "cosine":
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        batches = self.feed.batches(self._seed(epoch))
        losses = [self.update(batch, self._strength(epoch)) for batch in batches]
        if not losses:
            raise ValueError(f"loader gave no batch in epoch {epoch}; it must be iterable again and again")
        loss = float(self.ranks.total(torch.stack(losses).mean())) / self.ranks.size
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss} in epoch {epoch}: {self._cause(epoch)}")
        with self.feed.mixed(), self.average.applied():
            record = {"epoch": epoch, "loss": loss} | self.ranks.first(self.scorer.validate)
        if not math.isfinite(record.get("valid_loss", 0)):
            raise FloatingPointError(f"the validation loss is not finite in epoch {epoch}: {self._cause(epoch + 1)}")
        self._keep(record)
        return record

    def update(self, batch: Batch, strength: float) -> Tensor:
        """θ ← Optimizer(∇ [ℓ(F(G), y) + λ · ℓ(F(G), F(G′))]), with G′ from the adversary."""
        self.adversary.settings = self.settings if batch.eps is None else replace(self.settings, eps=batch.eps)
        task_loss, share = self.scorer.loss_of(batch)

        def gradients() -> Tensor:
            self.optimizer.zero_grad()
            parts = self.adversary.losses(batch.scene, task_loss, batch.clean, strength)
            total = torch.zeros((), device=self.feed.device)
            for _ in range(self.adversary.passes(strength)):
                with self.feed.mixed():
                    loss = self.synchronised(lambda: next(parts) * share)
                loss.backward()
                total = total + loss.detach()
            return total

        loss: Any = self.optimizer.step(gradients)  # type: ignore[arg-type]
        self.average.update()
        return loss

    def _strength(self, epoch: int) -> float:
        """The share of λ. A model that is still unsure would meet all of it by naming one class everywhere."""
        if epoch < self.warmup:
            return 0.0
        return min((epoch + 1 - self.warmup) / max(self.ramp, 1), 1.0) ** 2

    def _seed(self, epoch: int) -> torch.Generator:
        """An epoch's noise depends on the seed, the epoch and the rank alone, so runs can resume."""
        own = noise_key(self.settings.seed, epoch, self.ranks.rank)
        torch.default_generator.manual_seed(own)
        if self.feed.device.type == "cuda":
            torch.cuda.manual_seed(own)
        self.adversary.calls = own << 24
        return torch.Generator().manual_seed(noise_key(self.settings.seed, epoch))

    def _rehearse(self) -> None:
        """Meet a misfit between the user's module and the data now. It also sizes lazy layers."""
        if isinstance(self.network, Hosted):
            scene, settings = next(self.feed.batches(self._seed(-1))).scene, self.settings
            self.scorer.check_output(self.network.predict(scene).output, scene)
            if settings.moves_edges:
                self.network.check_reach(scene)
                if settings.candidates == "all":
                    Adversary(self.network, candidates="all").maximise(scene, torch.sum, 0)

    def _fit_prior(self) -> None:
        if isinstance(self.network, GPR) and (prior := self.network.prior) is not None:
            ids = self.feed.labelled["train"]
            prior.weight.copy_(self.ranks.first(lambda: prior.fitted(*self.feed.whole(ids), pick(self.scorer.y, ids))))

    def _keep(self, record: dict[str, float]) -> None:
        """Keep the epoch that validates best, but prefer those that have trained against the adversary.

        Accuracy on the clean graph peaks earlier than robustness does.
        """

        def rank(record: dict[str, float]) -> list[float]:
            return self.scorer.rank(record, early=record["epoch"] < self.settled)

        if self.best is None or rank(record) > rank(self.history[self.best["epoch"]]):
            with self.average.applied():
                state = {
                    name: copy.copy(v) if not isinstance(v, Tensor) else v.clone()
                    for name, v in self.network.state_dict().items()
                }
            self.best = {"epoch": record["epoch"], "state": state}
        self.history.append(record)

    def _cause(self, updates: int) -> str:
        broken = [name for name, p in self.network.named_parameters() if not p.isfinite().all()]
        if updates == 0:
            return "the untrained model's output or loss overflowed; check the model, or scale x and y down"
        what = f"parameter {broken[0]!r} is no longer finite" if broken else "the model's output overflowed"
        return f"{what}; lower lr={self.settings.lr}, or scale x down"

    def _result(self, interrupted: bool) -> Result:
        assert self.best is not None
        self.optimizer.zero_grad()
        best = self.best
        self.network.load_state_dict(self.ranks.first(lambda: best["state"]))
        self.network.eval()
        if best["epoch"] < self.settled < len(self.history):
            warnings.warn(
                f"epoch {best['epoch']} is kept, as it validates far better than all from {self.settled} on; "
                "it has had little or no adversarial training",
                stacklevel=4,
            )
        metrics = self.scorer.final()
        return Result(
            self.network,
            metrics,
            self.settings.metric,
            best["epoch"],
            self.history,
            self.settings.describe(),
            interrupted,
        )
