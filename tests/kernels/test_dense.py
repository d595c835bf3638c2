import pytest
import torch
import torch.nn.functional as F

from graphadv_kernels.dense import dense
from tests.helpers import assert_all_close, sampled, with_gradients


@sampled(
    rows=range(0, 41),
    width=[1, 7, 32, 47, 100],
    product=(False, True),
    addend=(False, True),
    relu=(False, True),
    dropout=[0.0, 0.3],
    dtype=[torch.float32, torch.float64, torch.bfloat16],
)
def test_matches_reference(fused, rows, width, product, addend, relu, dropout, dtype):
    tensors = [torch.randn(shape).to(dtype) for shape in ((rows, width), (width, width), (width,), (rows, width))]

    def run(backend, device):
        torch.manual_seed(1)
        return with_gradients(
            lambda x, w, b, a: dense(x, w if product else None, b, relu, dropout, backend, a if addend else None),
            *(tensor.to(device) for tensor in tensors),
        )

    assert_all_close(run(*fused), run("reference", fused.device), dtype)


@pytest.mark.parametrize(("rows", "columns", "width"), [(20_001, 64, 47), (9000, 200, 100), (700, 33, 3), (5, 1, 1)])
@pytest.mark.parametrize("added", [False, True])
def test_product_of_many_rows(rows, columns, width, added):
    addend = torch.randint(-3, 4, (rows, width)).float()
    x, weight, bias = (torch.randint(-3, 4, shape).float() for shape in ((rows, columns), (width, columns), (width,)))

    def run(backend):
        torch.manual_seed(1)
        return with_gradients(lambda *t: dense(*t[:3], True, 0.5, backend, *t[3:]), x, weight, bias, *[addend][:added])

    assert_all_close(run("cpu"), run("reference"), torch.float32)
    assert torch.equal(dense(x, weight, bias, True, backend="cpu"), F.linear(x, weight, bias).relu())


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(("columns", "width"), [(300, 7), (7, 300)])
def test_bf16_in_chunks_with_or_without_its_instructions(columns, width, native, monkeypatch):
    monkeypatch.setattr("graphadv_kernels.runtime.matmul._NATIVE_BF16", native)
    monkeypatch.setattr("graphadv_kernels.dense._CHUNK_BYTES", 1 << 12)
    tensors = [torch.randint(-1, 2, shape).float() for shape in ((1500, columns), (width, columns), (width,))]

    def run(backend, dtype):
        torch.manual_seed(1)
        return with_gradients(lambda *t: dense(*t, True, 0.5, backend), *(t.to(dtype) for t in tensors))

    assert_all_close(run("cpu", torch.bfloat16), run("reference", torch.float32), torch.bfloat16)


def test_a_weight_of_another_width_is_refused(target):
    with pytest.raises(ValueError, match="takes 4 columns"):
        dense(torch.ones(2, 3, device=target.device), torch.ones(5, 4, device=target.device), backend=target.backend)


@pytest.mark.parametrize("shape", [(500, 400), (1, 200_000)])
def test_dropout_is_unbiased_and_fresh(shape):
    first, second = (dense(torch.ones(shape), dropout=0.25, backend="cpu") for _ in range(2))
    assert abs(first.mean() - 1) < 0.01
    assert abs((first == 0).float().mean() - 0.25) < 0.005
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.25**2) < 0.005


def test_second_derivatives(fused):
    def layer(x, weight, bias, addend):
        torch.manual_seed(1)
        return dense(x, weight, bias, True, 0.3, fused.backend, addend)

    tensors = [torch.randn(s, device=fused.device).double().requires_grad_() for s in ((5, 3), (4, 3), 4, (5, 4))]
    assert torch.autograd.gradgradcheck(layer, tensors, fast_mode=True)
