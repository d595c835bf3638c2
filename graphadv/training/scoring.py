"""The task's loss on a batch, validation, and the final scores."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from graphadv.data.metrics import LOWER_IS_BETTER
from graphadv.feeds.base import Batch, Feed, pick
from graphadv.models import BuiltIn
from graphadv.scene import Scene
from graphadv_kernels.runtime.backends import widened

_LEAST_LEAD = 0.05  # as a share of the score
_PROBE_DECAY = (1e-1, 1e-2, 1e-3, 1e-4)  # the probe's penalty is chosen among these on validation


class Scorer:
    def __init__(self, feed: Feed) -> None:
        self.feed, self.network, self.task = feed, feed.network, feed.problem.task
        self.supervised = feed.settings.loss != "contrastive"
        self.y = self.targets = feed.problem.y
        if self.y is not None:
            self.y = self.targets = self.y.to(feed.device)
            if feed.settings.task == "regression" and isinstance(self.network, BuiltIn):
                self.targets = (self.y - self.network.center) / self.network.spread
        if self.supervised and not len(feed.labelled["valid"]):
            warnings.warn("the data has no validation labels, so the last epoch is kept", stacklevel=2)

    def check_output(self, out: Tensor, scene: Scene) -> None:
        if self.supervised and self.task is not None:
            self.task.check_output(out, len(scene.x) if scene.batch is None else int(scene.batch.max()) + 1)

    def loss_of(self, batch: Batch) -> tuple[Callable[[Tensor], Tensor], Tensor | float]:
        """The loss as a function of the output, and the factor that weights this rank's part.

        Gradients are averaged over ranks, so with that factor they are those of the joined batch.
        """
        task, ranks = self.task, self.feed.ranks
        y = pick(self.targets, batch.ids) if self.supervised and len(batch.ids) else None
        share: Tensor | float = 1.0
        if ranks.size > 1:
            known = len(batch.ids) if y is None else int((~y.isnan()).sum())
            count = torch.tensor(float(known * batch.counts), dtype=self.network.dtype, device=self.feed.device)
            share = count * ranks.size / ranks.total(count.clone())
        if y is None or task is None:
            return lambda out: out[:0].sum(), share
        return lambda out: task.loss(widened(out.index_select(0, batch.rows)), y), share

    def validate(self) -> dict[str, float]:
        ids = self.feed.labelled["valid"]
        if not self.supervised or self.task is None or not len(ids):
            return {}
        out = widened(self.feed.outputs(ids, final=False))
        return {"valid": self._score(out, ids), "valid_loss": float(self.task.loss(out, pick(self.targets, ids)))}

    def rank(self, record: dict[str, float], early: bool = False) -> list[float]:
        """Higher is better: the metric, then the loss. Without validation, the later epoch.

        An `early` epoch has to lead by more than chance would give it.
        """
        if "valid" not in record:
            return [record["epoch"]]
        score = -record["valid"] if self.feed.settings.metric in LOWER_IS_BETTER else record["valid"]
        if early:
            score -= abs(score) * max(_LEAST_LEAD, 2 / math.sqrt(len(self.feed.labelled["valid"])))
        return [-math.inf if math.isnan(score) else score, not early, -record["valid_loss"]]

    def final(self) -> dict[str, float]:
        parts = {part: ids for part, ids in self.feed.labelled.items() if len(ids)}
        if not parts:
            return {}
        if not self.supervised:
            seen = {part: ids for part, ids in parts.items() if part != "test"}
            with self.feed.mixed():
                embeddings = self._outputs(seen, final=False)
            self._fit_probe(embeddings, seen)
        outputs = self._outputs(parts, final=True)
        return {part: self._score(outputs[part], ids) for part, ids in parts.items()}

    def _outputs(self, parts: dict[str, Tensor], final: bool) -> dict[str, Tensor]:
        joined = widened(self.feed.outputs(torch.cat(list(parts.values())), final))
        return dict(zip(parts, joined.split([len(ids) for ids in parts.values()]), strict=True))

    def _score(self, out: Tensor, ids: Tensor) -> float:
        assert self.task is not None
        with torch.no_grad():
            return self.task.score(self.network.output(out), pick(self.y, ids))

    def _fit_probe(self, embeddings: dict[str, Tensor], parts: dict[str, Tensor]) -> None:
        """Give the network a linear layer from its frozen embeddings to the labels."""
        assert self.task is not None
        task, x, y = self.task, embeddings["train"], pick(self.targets, parts["train"])
        mean = x.mean(0)
        size = (x - mean).square().mean().sqrt().clamp(min=1e-12)
        x, check = (x - mean) / size, "valid" if "valid" in parts else "train"

        def fitted(decay: float) -> nn.Linear:
            probe = nn.Linear(x.shape[1], task.outputs, device=x.device, dtype=x.dtype)
            optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

            def loss() -> Tensor:
                optimizer.zero_grad()
                value = task.loss(probe(x), y) + decay * probe.weight.square().sum()
                value.backward()
                return value

            optimizer.step(loss)
            probe.requires_grad_(False).zero_grad()
            probe.weight.div_(size)
            probe.bias.sub_(probe.weight @ mean)
            return probe

        def rank(probe: nn.Linear) -> list[float]:
            self.network.probe = probe
            return self.rank({"valid": self._score(embeddings[check], parts[check]), "valid_loss": 0})

        self.network.probe = max(map(fitted, _PROBE_DECAY), key=rank)
