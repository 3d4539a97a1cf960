"""The ways in which CUDA differs from a CPU, one function for each, with where it comes from.

A rule is given a `Call` that runs on the pretend GPU, and a function that carries the call out. It may refuse the call,
change its arguments, or change its result. None was taken from a run on a real GPU; `make gpu` tries most there.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from gpu_memory import on_gpu, tensors_in
from torch import Tensor

RULES = defaultdict(list)  # by the name of the function that they apply to


@dataclass
class Call:
    name: str
    function: Any
    args: tuple
    kwargs: dict
    device: Any  # the `PretendGPU`

    def argument(self, place, name, default=None):
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)


def applies_to(names):
    def register(rule):
        for name in names.split():
            RULES[name].append(rule)
        return rule

    return register


def _jittered(tensor, call):
    """The tensor with other last bits, as after a sum in another order. Each call gives other ones."""
    steps = torch.randint(-2, 3, tensor.shape, generator=call.device.disorder, dtype=tensor.dtype)
    return tensor * (1 + torch.finfo(tensor.dtype).eps * steps)


# Where tensors and generators must be

_ACROSS_DEVICES = {
    *("to", "type_as", "copy_", "new_tensor", "view_as", "reshape_as", "expand_as"),
    *("__set__", "_has_compatible_shallow_copy_type"),  # with which a module moves its parameters
}
_TAKES_A_CPU_NUMBER = re.compile(
    r"(__[ri]?|_foreach_)?(add|r?sub|mul|div|truediv|pow|eq|ne|lt|le|gt|ge|and|or|where|(masked_)?fill|m..imum)_*"
)


def one_device(call, strays):
    """An operation's tensors share a device, but arithmetic may read a CPU tensor with no axes (TensorIterator.h).

    A CPU tensor may index a GPU's, and not the other way round (torch's own error). `strays` are the CPU
    tensors of a call that also has some on the GPU.
    """
    first = call.args[0] if call.args else None
    if call.name in ("__getitem__", "__setitem__"):
        indices = [index for index in tensors_in(call.args[1:2]) if index.ndim]
        if not on_gpu(first) and any(map(on_gpu, indices)):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        values = tensors_in(call.args[2:]) if indices else []  # assigning to a slice is a copy
        allowed = all(on_gpu(value) == on_gpu(first) or not value.ndim for value in values)
    elif _TAKES_A_CPU_NUMBER.fullmatch(call.name):
        written = first if re.fullmatch(r"__i.*|.*[^_]_", call.name) else call.kwargs.get("out")
        allowed = not any(stray.ndim or stray is written for stray in strays)
    else:
        allowed = call.name in _ACROSS_DEVICES
    if not allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {call.name} found cuda:0 and cpu")


def generator_on_the_same_device(generator, kind):
    """An operation draws only from a generator of its own kind of device (check_generator, in core/Generator.h)."""
    if generator.device.type != kind:
        raise RuntimeError(f"Expected a '{kind}' device type for generator but found '{generator.device.type}'")


@applies_to("rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal")
@applies_to("normal_ uniform_ bernoulli_ dropout dropout1d dropout2d dropout3d alpha_dropout")
def own_global_generator(call, proceed):
    """Without a generator, a GPU draws from a global one of its own, and not the CPU's (torch.cuda.get_rng_state)."""
    if call.kwargs.get("generator") is not None:
        return proceed()
    cpu, gpu = torch.default_generator, call.device.generator
    kept = cpu.get_state()
    cpu.set_state(type(cpu).get_state(gpu))
    try:
        return proceed()
    finally:
        type(cpu).set_state(gpu, cpu.get_state())
        cpu.set_state(kept)


@applies_to("numpy __array__")
def no_numpy(call, proceed):
    """NumPy cannot see a GPU's memory (the documentation of Tensor.numpy)."""
    if not call.kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return proceed().copy()


# What a GPU refuses


@applies_to("matmul __matmul__ __rmatmul__ mm bmm mv dot addmm linear")
def no_products_of_integers(call, proceed):
    """cuBLAS multiplies floating-point matrices only (known behaviour)."""
    if not (call.args[0].is_floating_point() or call.args[0].is_complex()):
        raise RuntimeError(f"{call.name} on CUDA is not implemented for {call.args[0].dtype}")
    return proceed()


@applies_to("embedding embedding_bag index_select gather scatter scatter_ cross_entropy nll_loss __getitem__")
def a_bad_index_ends_the_process(call, proceed):
    """A kernel checks its indices by an assertion, after which every call fails (known behaviour)."""
    try:
        return proceed()
    except (IndexError, RuntimeError) as error:
        by_tensor = len(tensors_in(call.args)) > 1  # the host checks a plain number
        if not (by_tensor and re.search("out of (range|bounds)", str(error))):
            raise
        call.device.failure = f"CUDA error: device-side assert triggered, by {call.name}"
        raise RuntimeError(call.device.failure) from error


@applies_to("lstm gru rnn_tanh rnn_relu")
def recurrent_gradients_need_training_mode(call, proceed):
    """In eval mode cuDNN does not keep what a recurrent layer's gradient needs (torch's own error)."""

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    results, training = proceed(), call.args[6]
    if torch.backends.cudnn.enabled and not training and results[0].requires_grad:
        for result in results:
            result.register_hook(refuse)
    return results


# What a GPU rounds otherwise

_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"


@applies_to("div div_ true_divide __truediv__ __itruediv__ __idiv__")
def division_by_a_number_multiplies(call, proceed):
    """To divide by a number on the host, a GPU multiplies by its reciprocal (native/cuda/BinaryDivTrueKernel.cu)."""
    divisor = call.argument(1, "other")
    if call.kwargs or (isinstance(divisor, Tensor) and on_gpu(divisor)):
        return proceed()
    dtype = torch.float64 if call.args[0].dtype == torch.float64 else torch.float32
    reciprocal = torch.as_tensor(divisor, dtype=dtype).reciprocal()
    in_place = call.name in ("div_", "__itruediv__", "__idiv__")
    return call.args[0].mul_(reciprocal) if in_place else call.args[0] * reciprocal


def _to_ten_bits(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    fraction, exponent = torch.frexp(tensor.detach())
    return tensor + (torch.ldexp((fraction * 2**11).round(), exponent - 11) - tensor.detach())


@applies_to(f"{_CONVOLUTIONS} matmul __matmul__ mm bmm linear")
def tf32_keeps_ten_bits(call, proceed):
    """Convolutions round their factors to TF32 by default, and products do if asked (torch.backends.cudnn.conv)."""
    switch = torch.backends.cudnn.conv if call.name.startswith("conv") else torch.backends.cuda.matmul
    if switch.fp32_precision == "tf32":
        call.args = (*map(_to_ten_bits, call.args[:2]), *call.args[2:])
    return proceed()


@applies_to(_CONVOLUTIONS)
def cudnn_chooses_its_algorithm(call, proceed):
    """A convolution's gradient repeats only with `deterministic` and without `benchmark` (the notes on randomness)."""
    cudnn, result = torch.backends.cudnn, proceed()
    if result.requires_grad:
        result.register_hook(lambda by: by if cudnn.deterministic and not cudnn.benchmark else _jittered(by, call))
    return result


def _occurs(call, times):
    """Does the call's index name some place this many times?"""
    dim, index = call.argument(1, "dim"), call.argument(2, "index")
    places = (index.flatten() if call.name.startswith("index") else index.movedim(dim, -1)).sort().values
    return bool((places[..., times - 1 :] == places[..., : 1 - times]).any())


@applies_to("cumsum cumsum_ bincount index_add index_add_ scatter_add scatter_add_")
def sums_have_no_order(call, proceed):
    """These add in no fixed order (torch.use_deterministic_algorithms). It shows in three terms that are not whole."""
    result = proceed()
    if result.is_floating_point() and result.frac().any() and ("add" not in call.name or _occurs(call, 2)):
        result.data.copy_(_jittered(result.data, call))
    return result


@applies_to("index_select gather")
def gradients_of_picking_have_no_order(call, proceed):
    """So do the gradients of these (the same list), which shows where a value is picked three times."""
    result = proceed()
    if result.requires_grad and _occurs(call, 3):
        result.register_hook(lambda by: _jittered(by, call))
    return result
