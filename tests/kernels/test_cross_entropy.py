import pytest
import torch
import torch.nn.functional as F

from graphadv_kernels.cross_entropy import cross_entropy, sharpened
from tests.helpers import assert_all_close, sampled, with_gradients


@sampled(
    rows=range(1, 41),
    width=[1, 2, 7, 32, 47, 1433],
    size=[1, 200],
    dtype=[torch.float32, torch.float64, torch.bfloat16],
)
def test_matches_torch(target, rows, width, size, dtype):
    clean, logits = (size * torch.randn(2, rows, width, device=target.device)).to(dtype)
    expected = (clean.double() / 0.5).softmax(1)
    found = sharpened(clean, 0.5, target.backend)
    entropy = F.cross_entropy(clean.double() / 0.5, expected, reduction="none")
    assert_all_close(found, [expected, entropy], found[0].dtype)
    assert_all_close(
        with_gradients(lambda z: cross_entropy(z, found[0], target.backend, found[1]), logits),
        with_gradients(lambda z: F.cross_entropy(z, expected) - entropy.mean(), logits.double()),
        dtype,
    )


def test_nan_and_second_derivative(fused):
    logits = torch.randn(4, 5, device=fused.device).double().requires_grad_()
    wanted = logits.detach().flip(0).softmax(1)
    assert torch.autograd.gradgradcheck(lambda z: cross_entropy(z, wanted, fused.backend), logits)
    broken = logits.detach().float()
    broken[2, 3] = torch.nan
    assert cross_entropy(broken, wanted, fused.backend).isnan()


@pytest.mark.parametrize("width", [3, 40])
def test_a_row_of_nan_or_huge_logits_leaves_its_neighbours_alone(fused, width):
    logits = torch.randn(2000, width, device=fused.device)
    logits[1::4], logits[3::4, 0] = torch.nan, 1e30
    found, entropy = sharpened(logits, 0.5, fused.backend)
    expected = (2 * logits[::2].double()).softmax(1)
    assert_all_close([found[::2], entropy[::2]], [expected, torch.special.entr(expected).sum(1)], found.dtype)
