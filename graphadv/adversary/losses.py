"""Consistency losses ℓ between the clean and the perturbed output, averaged over all rows."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from graphadv.settings import AdversarySettings
from graphadv_kernels.cross_entropy import cross_entropy, sharpened
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.backends import widened

_NEGATIVES = 1024
_CHUNK = 512
_CONTRAST_TEMPERATURE = 0.5


class Distance:
    """ℓ(clean, ·). Whatever depends on the clean output alone is computed once."""

    def __init__(self, clean: Tensor, settings: AdversarySettings, backend: str, key: int) -> None:
        self.regression, self.backend = settings.task == "regression", backend
        self.kind = settings.loss or ("l2" if self.regression else "kl")
        self.binary = settings.task == "binary" or clean.shape[1] == 1
        if self.kind == "contrastive":
            self.target = F.normalize(widened(clean), dim=1)
            drawn = torch.randperm(len(clean), generator=torch.Generator().manual_seed(key))
            self.negatives = drawn[:_NEGATIVES].to(clean.device)
        elif self.regression:
            self.target = widened(clean)
        else:
            self.target, self.entropy = sharpened(self._classes(clean), settings.temperature, backend)

    def _classes(self, logits: Tensor) -> Tensor:
        """Each binary task becomes a row of two classes."""
        return F.pad(logits.reshape(-1, 1), (1, 0)) if self.binary else logits

    def __call__(self, out: Tensor) -> Tensor:
        if self.kind == "kl":
            return cross_entropy(self._classes(out), self.target, self.backend) - self.entropy
        if self.kind == "contrastive":
            return self._contrast(F.normalize(widened(out), dim=1))
        if self.regression:
            return (out - self.target).square().mean()
        return (self._classes(widened(out)).softmax(1) - self.target).square().sum(1).mean()

    def _contrast(self, view: Tensor) -> Tensor:
        """InfoNCE against a sample of the other rows, so that memory is linear in the rows."""
        agreement = (view * self.target).sum(1) / _CONTRAST_TEMPERATURE
        negatives = self.target[self.negatives] / _CONTRAST_TEMPERATURE

        def summed(rows: Tensor, negatives: Tensor) -> Tensor:  # cosines are bounded, so nothing overflows
            return widened(dense(rows, negatives, backend=self.backend)).exp().sum(1)

        # The scores of a chunk stay in the cache, and are made again for the backward pass.
        chunks = view.split(_CHUNK if view.is_cpu else 64 * _CHUNK)
        others = torch.cat([checkpoint(summed, rows, negatives, use_reentrant=False) for rows in chunks])
        own = agreement.exp().index_fill(0, self.negatives, 0)  # a drawn row is among the others already
        return ((own + others).log() - agreement).mean()
