"""Where PyG's explainers put their edge mask in a built-in model."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing


class EdgeMask(MessagePassing):
    """They look for message-passing layers. This one passes none, and turns the mask into factors on the weights."""

    def forward(self, weight: Tensor | None, edge_index: Tensor) -> Tensor:
        weight = torch.ones_like(edge_index[0], dtype=torch.float32) if weight is None else weight
        return self.explain_message(weight[:, None], None)[:, 0]

    def propagate(self, *args: object, **kwargs: object) -> Tensor:
        """Without one of its own, PyG would generate it, and leave the source in the temporary folder at every run."""
        raise TypeError("an EdgeMask passes no messages")
