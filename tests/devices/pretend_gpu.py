"""A pretend `cuda:0`, which computes on the CPU and enforces the rules in `gpu_rules`.

It sees each call of torch's Python interface in the thread that entered it. It does not see inside such a call, nor
inside torch's own gradient formulas, and it shows nothing about speed, memory or the rounding of real kernels.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from gpu_generator import GPUGenerator
from gpu_memory import GPU, mark, on_gpu, storage_of, tensors_in
from gpu_rules import RULES, Call, generator_on_the_same_device, one_device
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

_DEVICE_NAMES = (str, torch.device)


def _attribute(getter, tensor):
    """An attribute of a tensor, as a GPU's would give it."""
    name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
    if name not in ("device", "is_cuda", "is_cpu", "grad") or value is None or not on_gpu(tensor):
        return value
    return mark(value) if name == "grad" else {"device": GPU, "is_cuda": True, "is_cpu": False}[name]


def _take_destination(call):
    """The kind of device that the call names for its result, if any. The call is changed to name the CPU instead."""

    def real(device):
        return "cpu" if torch.device(device).type == "cuda" else device

    if call.name in ("cpu", "cuda"):
        call.function, call.args, call.kwargs = Tensor.cpu, call.args[:1], {}
        return call.name
    if (device := call.kwargs.get("device")) is not None:
        call.kwargs = call.kwargs | {"device": real(device)}
        return torch.device(device).type
    if call.name in ("to", "type_as") and isinstance(other := call.argument(1, "other"), Tensor):
        return "cuda" if on_gpu(other) else other.device.type
    if call.name == "to" and isinstance(device := call.argument(1, "device"), _DEVICE_NAMES):
        call.args = (call.args[0], real(device), *call.args[2:])
        return torch.device(device).type
    if call.name in ("tensor", "as_tensor") and not isinstance(call.argument(0, "data"), Tensor):
        return "cpu"
    return None


class PretendGPU(TorchFunctionMode):
    """Decides on which device each call runs, and applies the rules to those on the GPU."""

    def __init__(self):
        super().__init__()
        self.generator = GPUGenerator(GPU)  # the global one
        self.disorder = torch.Generator().manual_seed(0)
        self.failure = None  # the error that has made the device unusable

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        call = Call(name, function, args, kwargs or {}, self)
        tensors = tensors_in((*args, *call.kwargs.values()))
        strays = [tensor for tensor in tensors if not on_gpu(tensor)]
        reads_gpu = len(strays) < len(tensors)
        destination = None if name in ("device", "_parse_to") else _take_destination(call)
        kind = destination or ("cuda" if reads_gpu else "cpu")
        if reads_gpu and strays:
            one_device(call, strays)
        if call.kwargs.get("generator") is not None and kind != "meta":
            generator_on_the_same_device(call.kwargs["generator"], kind)
        if self.failure and (reads_gpu or kind == "cuda"):
            raise RuntimeError(self.failure)
        result = self._run(call, RULES.get(name, ()) if kind == "cuda" else ())
        if destination and isinstance(result, Tensor):
            stays = tensors and storage_of(result) is storage_of(tensors[0]) and on_gpu(result) == (kind == "cuda")
            result = result if stays or not (reads_gpu or kind == "cuda") else result.clone()
        if kind == "cuda":
            for tensor in tensors_in([result]):
                if not any(storage_of(tensor) is storage_of(stray) for stray in strays):
                    mark(tensor)
        return result

    def _run(self, call, rules):
        if rules:
            return rules[0](call, partial(self._run, call, rules[1:]))
        return call.function(*call.args, **call.kwargs)

    def follow_backward(self, apply):
        """Torch leaves the mode for a backward pass. This enters it again for gradients that are written in Python."""

        def followed(context, *gradients):
            if any(map(on_gpu, tensors_in(context.saved_tensors))):
                gradients = [mark(each.clone()) if isinstance(each, Tensor) else each for each in gradients]
            with self:
                return apply(context, *gradients)

        return followed


def _driver(device):
    """What `torch.cuda` would ask the driver."""
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "synchronize": lambda *_: None,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda *_: "a pretend GPU",
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=8 << 30),
        "default_generators": (device.generator,),
        "get_rng_state": lambda *_: device.generator.get_state(),
        "set_rng_state": lambda state, *_: device.generator.set_state(state),
    }


@contextmanager
def pretend_gpu():
    """Give this machine a GPU until the block ends. It is for machines that have none."""
    if torch.cuda.is_available():
        raise RuntimeError("there is a GPU already; use it")
    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports parts of torch that remember what devices exist
    device = PretendGPU()
    with ExitStack() as stack:
        for change in (
            patch.multiple(torch.cuda, **_driver(device)),
            patch.object(torch, "Generator", GPUGenerator),
            patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: None),
            patch.object(torch.nn.RNNBase, "flatten_parameters", lambda self: None),  # which calls cuDNN itself
            patch.object(BackwardCFunction, "apply", device.follow_backward(BackwardCFunction.apply)),
            device,
        ):
            stack.enter_context(change)
        yield device
