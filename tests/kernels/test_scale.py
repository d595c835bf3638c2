import torch

from graphadv_kernels.scale import inverse_degree
from tests.helpers import assert_all_close, sampled, with_gradients


@sampled(
    nodes=[0, 1, 33, 40_000],
    shapes=[((), None), ((), ()), ((3,), (3,)), ((3,), ()), ((), (3,))],
    root=(False, True),
    dtype=[torch.float32, torch.float64],
)
def test_matches_reference(fused, nodes, shapes, root, dtype):
    tensors = [torch.randint(3, (nodes, *shape)).to(dtype) * 0.75 for shape in shapes if shape is not None]

    def run(backend, device):
        return with_gradients(
            lambda degree, loops=None: inverse_degree(degree, loops, root, backend), *(t.to(device) for t in tensors)
        )

    assert_all_close(run(*fused), run("reference", "cpu"), dtype)
