"""A pretend GPU for a machine without one. A tensor is "on the GPU" if its storage carries a mark.

Inside `PretendGPU()`, marked tensors say that they are on cuda:0. Mixing them with host tensors raises, as
CUDA does, and each call that would make the host wait is noted. It knows nothing of streams, of several
GPUs or of CUDA's own autocast lists.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphadv_kernels.runtime import backends

CUDA = torch.device("cuda", 0)
# The host needs a value or a size from each of these.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_READS |= {"unique_consecutive", "_coalesce", "_to_sparse", "_to_sparse_csr"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_LAUNCH = ("empty", "_local_scalar_dense", "_unsafe_view", "lift_fresh", "set_", "is_same_size", "shallow_copy")


@contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not torch.nn.parameter.is_lazy(leaf)]


def _storages(tensor):
    if tensor.layout == torch.strided:
        return [tensor.untyped_storage()]
    with _unwatched():
        coo, plain = tensor.layout == torch.sparse_coo, tensor.detach()
        parts = (
            (plain._values(), plain._indices()) if coo else (plain.values(), plain.crow_indices(), plain.col_indices())
        )
        return [part.untyped_storage() for part in parts]


def _marked(tensor):
    return getattr(_storages(tensor)[0], "on_gpu", False)


def _mark(values, on_gpu=True):
    for tensor in _tensors(values):
        for storage in _storages(tensor):
            storage.on_gpu = on_gpu
    return values


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _place():
    """The innermost function of the trainer on the stack, or else of the kernels."""
    names = [f"{f.f_globals.get('__name__')}.{f.f_code.co_name}" for f, _ in traceback.walk_stack(None)]
    ours = [name for package in ("graphadv.", "graphadv_kernels.") for name in names if name.startswith(package)]
    return ours[0] if ours else "the caller"


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, on_gpu):
        ctx.on_gpu = on_gpu
        with _unwatched():
            return _mark(tensor.detach().clone(), on_gpu)

    @staticmethod
    def backward(ctx, grad):
        return _Copy.apply(grad, not ctx.on_gpu), None


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = _is_gpu(device)
        return generator

    def __init__(self, device="cpu"):
        pass


class _Calls(TorchFunctionMode):
    """Answers questions about devices, and carries out moves."""

    def __init__(self, gpu):
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("graphadv") for kind in types):  # so that a stand-in's own calls are watched
            return NotImplemented
        kwargs, name, gpu = dict(kwargs or {}), getattr(function, "__name__", ""), self.gpu
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in ("device", "is_cuda", "is_cpu") and _tensors(args) and _marked(args[0]):
                return {"device": CUDA, "is_cuda": True, "is_cpu": False}[asked]
            return function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._to(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            _storages(pinned)[0].pinned = True
            return pinned
        if name == "_parse_to":
            return function(*args, **kwargs)
        on_gpu, device = any(map(_marked, _tensors(args, kwargs))), kwargs.get("device")
        if name in ("numpy", "__array__") and on_gpu and not kwargs.get("force"):
            raise TypeError(f"can't convert cuda:0 device type tensor to numpy, at {_place()}")
        if name in ("numpy", "__array__", "tolist", "__deepcopy__"):
            gpu.waited(name, on_gpu and name != "__deepcopy__")
            with _unwatched():
                result = function(*args, **kwargs)
                return _mark(result, on_gpu) if name == "__deepcopy__" else result
        if device is not None and torch.device(device).type != "meta":
            on_gpu, kwargs["device"] = _is_gpu(device), "cpu"
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._to(function(*args, **kwargs), CUDA if on_gpu else "cpu")
        if name == "__setitem__" and on_gpu and not isinstance(args[2], Tensor):
            gpu.waited("a number put by index", any(index.dtype != torch.bool for index in _tensors(args[1])))
        if (generator := kwargs.get("generator")) is not None and getattr(generator, "on_gpu", False) != on_gpu:
            raise RuntimeError(f"the generator is on another device than the result, at {_place()}")
        with gpu.creating(on_gpu):
            result = function(*args, **kwargs)
        return result if device is None else _mark(result, on_gpu)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(*args, **kwargs)
        wanted = _marked(args[0]) if _tensors(args[:1]) else _marked(tensor) if device is None else _is_gpu(device)
        if wanted != _marked(tensor):
            self.gpu.waited("copy", not (non_blocking and getattr(_storages(tensor)[0], "pinned", False)))
            tensor = _Copy.apply(tensor, wanted)
        return tensor.to(dtype or tensor.dtype, copy=copy)


class _Operators(TorchDispatchMode):
    """Checks each operator's devices, and marks its results."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, inputs = operator.overloadpacket.__name__, _tensors(args, kwargs)
            on_gpu = any(map(_marked, inputs)) if inputs else self.gpu.creates_on_gpu
            if on_gpu:
                self._check(name, args, kwargs or {}, [tensor for tensor in inputs if not _marked(tensor)])
                self.gpu.launches += not (operator.is_view or any(word in name for word in _NO_LAUNCH))
            result = operator(*args, **kwargs or {})
            return _mark(result) if on_gpu and name != "copy_" else result

    def _check(self, name, args, kwargs, on_host):
        masks = name in ("index", "index_put_") and any(index.dtype == torch.bool for index in _tensors(args[1]))
        masks = masks and (name == "index" or args[2].dim() > 0)
        sized = name == "repeat_interleave" and kwargs.get("output_size") is None
        self.gpu.waited(name, name in _READS or masks or sized)
        if name == "copy_" or (
            name in _INDEXING and _marked(args[0]) and all(t.dim() == 0 or _marked(t) for t in _tensors(args[2:]))
        ):
            self.gpu.waited("copy", any(tensor.dim() or name == "copy_" for tensor in on_host))
        elif any(tensor.dim() or name in ("cat", "stack") for tensor in on_host) and "shallow_copy" not in name:
            raise RuntimeError(f"Expected all tensors to be on the same device: {name}, at {_place()}")


class PretendGPU(ExitStack):
    """`waits` counts by the function that waited, and `launches` counts operators and kernels.

    Numba's kernels stand in for Triton's, unless `interpret` asks for the far slower interpreter.
    """

    def __init__(self, interpret=False):
        super().__init__()
        self.interpret, self.creates_on_gpu = interpret, False
        self.waits, self.launches = Counter(), 0

    def waited(self, what, happened=True):
        if happened:
            self.waits[_place(), what] += 1

    @contextmanager
    def creating(self, on_gpu):
        before, self.creates_on_gpu = self.creates_on_gpu, on_gpu
        try:
            yield
        finally:
            self.creates_on_gpu = before

    def _launch(self, kernel, *arguments, **named):
        with _unwatched():
            if not all(map(_marked, _tensors(arguments))):
                raise ValueError(f"a kernel was given a host tensor, at {_place()}")
            self.launches += 1
            return _mark(kernel(*arguments, **named))

    def _stand_in(self, module):
        numba = backends.bodies(module.__name__.split(".")[-2], "cpu")

        def body(name):
            if name == "combine":  # Numba's neither cuts nor pads
                return lambda x, by, out: numba.combine(F.pad(x, (0, out.shape[-1] - x.shape[-1])), by, out)
            if name == "schedule":
                return lambda ptr, *_: ptr.new_empty(0, 4)
            return lambda *arguments, **named: self._launch(getattr(numba, name), *arguments, **named)

        return type("StandIn", (), {"__getattr__": lambda _, name: body(name)})()

    def __enter__(self):
        calls, engine, autocast = _Calls(self), torch.autograd._engine_run_backward, torch.autocast.__init__

        def backward(*arguments, **named):  # a mode is off while it handles a call, here `backward` itself
            with calls:
                return engine(*arguments, **named)

        answers = {"is_available": True, "current_device": 0, "device_count": 1, "is_bf16_supported": True}
        answers |= {"mem_get_info": (80 << 30, 80 << 30), "memory_reserved": 0, "memory_allocated": 0}
        answers |= {"get_device_name": "pretend", "device": nullcontext(), "is_current_stream_capturing": False}
        answers |= dict.fromkeys(["manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state", "synchronize"])
        patches = {f"torch.cuda.{name}": lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            real = getattr(torch, name)
            patches[f"torch.{name}"] = lambda device=None, real=real: real("cpu")
        patches["torch.autocast.__init__"] = lambda mode, device_type, *a, **k: autocast(mode, "cpu", *a, **k)
        patches["torch.accelerator.current_accelerator"] = lambda *_, **__: None  # or torch looks for a driver
        patches |= {"torch.Generator": _Generator, "torch.autograd._engine_run_backward": backward}
        if self.interpret:
            from triton.runtime.interpreter import InterpretedFunction

            run = InterpretedFunction.run
            patches["triton.runtime.interpreter.InterpretedFunction.run"] = lambda *a, **k: self._launch(run, *a, **k)
        else:
            patches["graphadv_kernels.runtime.backends._Bodies"] = self._stand_in
        for name, replacement in patches.items():
            self.enter_context(mock.patch(name, replacement))
        # Saved-tensor hooks run unwatched, so recomputation would seem to change the device.
        self.enter_context(
            mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {"shape": x.shape})
        )
        backends.bodies.cache_clear()
        self.callback(backends.bodies.cache_clear)
        self.enter_context(calls)
        self.enter_context(_Operators(self))
        return self
