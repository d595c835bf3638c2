import copy

import pytest
import torch
from torch import nn

from graphadv_kernels.batch_norm import batch_norm
from graphadv_kernels.runtime.backends import sum_dtype
from tests.helpers import assert_all_close, sampled


def random_norm(width, dtype, **options):
    norm = nn.BatchNorm1d(width, dtype=dtype, **options)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def everything(function, x, norm):
    x = x.clone().requires_grad_()
    out = function(x, norm)
    upstream = (torch.arange(out.numel()) * 5 % 7 - 3).view(out.shape).to(out) * out.detach() / 8  # 0 at the kink
    return [out, *torch.autograd.grad(out, [x, *norm.parameters()], upstream), *norm.buffers()]


@sampled(
    rows=[3, 5, 40, 700, 3000],
    width=[1, 7, 32, 47, 100],
    relu=(False, True),
    mode=["train", "eval", "statistics kept", "no statistics"],
    dtype=[torch.float32, torch.float64, torch.bfloat16],
)
def test_matches_torch(fused, rows, width, relu, mode, dtype):
    x = (torch.randn(width, rows).t() * 2 + 1).to(dtype)
    norm = random_norm(width, sum_dtype(dtype), track_running_stats=mode != "no statistics")
    norm.train(mode in ("train", "statistics kept")).track_running_stats = mode in ("train", "eval")
    ours = copy.deepcopy(norm).to(fused.device)
    actual = everything(lambda x, norm: batch_norm(x, norm, relu, fused.backend), x.to(fused.device), ours)
    expected = everything(lambda x, norm: batch_norm(x, norm, relu, "reference"), x.double(), norm.double())
    assert actual[0].dtype == dtype
    assert_all_close(actual, expected, dtype)


def test_a_large_mean_does_not_swamp_the_variance(fused):
    x = torch.randn(5000, 3, device=fused.device) + 1e4
    out = batch_norm(x, nn.BatchNorm1d(3, device=fused.device), False, fused.backend)
    assert (out.std(0) - 1).abs().max() < 1e-3


@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives(fused, training):
    norm = random_norm(3, torch.float64).to(fused.device).train(training)
    x = torch.randn(6, 3, dtype=torch.float64, device=fused.device, requires_grad=True)
    inputs = x, norm.weight, norm.bias
    assert torch.autograd.gradgradcheck(lambda x, *_: batch_norm(x, norm, True, fused.backend), inputs, fast_mode=True)


def test_what_torch_refuses_is_refused(fused):
    norm = nn.BatchNorm1d(3, device=fused.device)
    with pytest.raises(ValueError, match="more than 1 value"):
        batch_norm(torch.ones(1, 3, device=fused.device), norm, True, fused.backend)
    with pytest.raises(RuntimeError, match="should contain 4 elements"):
        batch_norm(torch.ones(5, 4, device=fused.device), norm, True, fused.backend)
