"""The kernels in plain PyTorch: find the edge weights that change a layer's output the most."""

import torch

from graphadv_kernels import Graph, aggregate, sign_step_

torch.manual_seed(0)
graph = Graph(torch.randint(1000, (2, 8000)), num_nodes=1000)
x, clean = torch.randn(1000, 64), torch.ones(8000)
target = aggregate(graph, x, clean, norm="sym", self_loops=True)

weight = (clean - 0.05 * torch.rand(8000)).requires_grad_()
for step in range(4):
    change = (aggregate(graph, x, weight, norm="sym", self_loops=True) - target).square().mean()
    (grad,) = torch.autograd.grad(change, weight)
    sign_step_(weight, grad, clean, step_size=0.1, eps=0.3)
    print(f"step {step}: change {change.item():.6f}")
