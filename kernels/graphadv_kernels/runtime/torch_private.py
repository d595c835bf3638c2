"""Every private part of torch that the kernels use. None has a public counterpart that is as quick."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

has_storage = torch._C._has_storage  # false for the wrappers of vmap and grad
is_zero_tensor = Tensor._is_zerotensor  # autograd's stand-in for a zero gradient, whose data pointer is null
in_jit_trace = torch._C._is_tracing
_in_functorch, _dispatch_modes = torch._C._are_functorch_transforms_active, torch._C._len_torch_dispatch_stack
without_transforms = torch._C._DisableFuncTorch


def is_intercepted() -> bool:
    """Whether any transform, dispatch mode or `torch.jit.trace` is in progress."""
    return _in_functorch() or forward_ad._current_level >= 0 or _dispatch_modes() > 0 or in_jit_trace()


def in_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in progress."""
    return _in_functorch() or forward_ad._current_level >= 0


def in_fx_trace() -> bool:
    """Whether `make_fx` or a fake mode is active. Both may pass ordinary tensors."""
    if not _dispatch_modes():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ by oneDNN, or by `F.linear` where this build of torch lacks the operator."""
    linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return torch.nn.functional.linear(x, weight) if linear is None else linear(x, weight, None, "none", [], "")


def openmp() -> tuple[Any, int]:
    """`GOMP_parallel` and the address of `omp_get_thread_num` in torch's OpenMP library, or None and 0."""
    library = ctypes.CDLL(torch._C.__file__)
    parallel = getattr(library, "GOMP_parallel", None)
    if parallel is None:
        return None, 0
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel, ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value or 0
