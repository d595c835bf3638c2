import pytest
import torch

from graphadv_kernels.runtime import memory
from graphadv_kernels.runtime.copies import rescaled, rows_in_bf16

SHAPE, LIKE = (1 << 20, 2), torch.ones(1)


def test_storage_is_reused_only_once_nothing_refers_to_it(monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory._Pool())
    anchor, first = memory.empty(SHAPE, LIKE), memory.empty(SHAPE, LIKE).fill_(1)
    address, view = first.data_ptr(), first[5:7].numpy()
    del first
    second = memory.empty(SHAPE, LIKE).fill_(2)
    assert second.data_ptr() != address
    assert view.tolist() == [[1, 1], [1, 1]]
    del view
    assert memory.empty(SHAPE, LIKE).data_ptr() == address
    del anchor, second
    assert not memory._pool.free


def test_changing_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(memory, "_pool", pool := memory._Pool())
    anchor = memory.empty(SHAPE, LIKE)
    for step in range(1, 40):
        memory.empty((step << 20,), LIKE)
    assert sum(map(len, pool.free.values())) <= 2 * (39 << 22) + anchor.nbytes


def test_a_burst_is_given_back_and_a_loop_keeps_its_blocks_until_they_lie_idle(monkeypatch):
    monkeypatch.setattr(memory, "_SPARE_BYTES", spare := 20 << 20)
    monkeypatch.setattr(memory, "_pool", pool := memory._Pool())
    anchor = memory.empty(SHAPE, LIKE)

    def epoch():
        outputs = [memory.empty((rows << 20, 2), LIKE) for rows in (1, 2, 3) * 4]
        del outputs
        return dict(pool.free)

    assert sum(map(len, epoch().values())) <= spare
    kept = epoch()
    assert len(kept) == 12
    for _ in range(3):
        pool.sweep()
        assert epoch().keys() == kept.keys()
    pool.sweep(), pool.sweep()
    assert not pool.free and len(pool.used) == 1 and anchor.numel()


def test_autograd_adds_to_a_pooled_gradient_in_place():
    x, parts = torch.ones(1 << 20, requires_grad=True), []

    def pooled(grad):
        out = memory.empty(x.shape, x).fill_(1)
        parts.append(out.data_ptr())
        return out

    branches = [x.clone(), x.clone()]
    for branch in branches:
        branch.register_hook(pooled)
    (grad,) = torch.autograd.grad(branches[0].sum() + branches[1].sum(), x)
    assert grad.data_ptr() in parts and grad.unique().tolist() == [2]


@pytest.mark.parametrize("width", [1, 32, 100])
def test_rows_are_taken_and_rounded_as_torch_does(width):
    x, ids = torch.randn(50, width), torch.randint(50, (5000,))
    assert torch.equal(rows_in_bf16(x, ids), x[ids].bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_columns_are_rescaled_as_torch_does(dtype):
    x, (center, scale, offset) = torch.randn(47, 3000).to(dtype).t(), torch.randn(3, 47)
    torch.testing.assert_close(rescaled(x, center, scale, offset), ((x - center) * scale + offset).to(dtype))
