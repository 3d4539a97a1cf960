"""Each rule of the pretend GPU fires, and nothing of it is left afterwards.

The tests that take `gpu` also run on a real one, where they check the rules themselves.
"""

import copy

import numpy as np
import pytest
import torch
from pretend_gpu import pretend_gpu
from torch import nn
from torch.nn import functional

only_pretend = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU need not show it, or would not survive")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_results_are_on_the_device_of_their_inputs(gpu):
    cpu = noise(3, 3)
    there, layer = cpu.cuda(), nn.Linear(3, 2).to("cuda")
    layer(there).sum().backward()
    made = [torch.zeros(2, device="cuda"), torch.tensor([1], device="cuda"), there.new_tensor([1]), cpu.to(there)]
    derived = [there.T, there + 1, there.max(1).values, there[torch.arange(2)], there * torch.tensor(2.0)]
    others = [copy.deepcopy(there), copy.deepcopy(layer).bias, layer.weight.grad, torch.vmap(torch.sin)(there)]
    for tensor in (*made, *derived, *others, torch.as_tensor(cpu.numpy(), device="cuda")):
        assert tensor.is_cuda and not tensor.is_cpu and tensor.device == torch.device("cuda", 0)
    back = [there.cpu(), there.to("cpu", torch.float64), there.to(cpu), torch.tensor([there.sum()]), layer.cpu().bias]
    for tensor in (cpu, *back, torch.zeros_like(there, device="cpu"), torch.empty(3, 3).copy_(there)):
        assert tensor.is_cpu and not tensor.is_cuda and tensor.device == torch.device("cpu")
    assert there.to("cuda") is there and there.is_cuda and torch.equal(there.cpu(), cpu)
    there.zero_()
    assert torch.equal(cpu, noise(3, 3))


REFUSED = {
    "a sum": (lambda x: x + torch.ones(3), "same device"),
    "a layer": (lambda x: nn.Linear(3, 1)(x), "same device"),
    "a stack of numbers": (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), "same device"),
    "a total on the CPU": (lambda x: torch.tensor(0.0).add_(x.sum()), "same device"),
    "an assignment": (lambda x: x.__setitem__(torch.arange(2), torch.ones(2)), "same device"),
    "an index": (lambda x: torch.ones(3)[x.long()], "indices should be"),
    "the CPU's generator": (lambda x: x.normal_(generator=torch.Generator()), "device type for generator"),
    "the GPU's generator": (lambda x: torch.rand(1, generator=torch.Generator("cuda")), "device type for generator"),
    "the CPU's state": (lambda x: torch.Generator("cuda").set_state(torch.get_rng_state()), "wrong size"),
    "numpy": (lambda x: x.numpy(), "to numpy"),
    "a NumPy function": (np.asarray, "to numpy"),
    "a product of integers": (lambda x: x.long() @ x.long(), "not implemented"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cuda_refuses(gpu, case):
    call, message = REFUSED[case]
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(torch.ones(3, device="cuda"))


def test_a_gradient_that_is_written_in_python_obeys_the_rules(gpu):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, device):
            context.save_for_backward(x)
            context.device = device
            return x.clone()

        @staticmethod
        def backward(context, by):
            return by * torch.full((3,), 2.0, device=context.device), None

    x = torch.ones(3, device="cuda", requires_grad=True)
    assert torch.autograd.grad(Scaled.apply(x, "cuda").sum(), x)[0].tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        Scaled.apply(x, "cpu").sum().backward()


def test_the_gpu_has_random_numbers_of_its_own(gpu):
    there, here = (torch.rand(4, generator=torch.Generator(on).manual_seed(1), device=on) for on in ("cuda", "cpu"))
    assert there.tolist() != here.tolist()
    cpu_state, gpu_state, ones = torch.get_rng_state(), torch.cuda.get_rng_state(), torch.ones(99, device="cuda")
    first, second = functional.dropout(ones), functional.dropout(ones)
    assert not torch.equal(first, second) and torch.equal(torch.get_rng_state(), cpu_state)
    torch.cuda.set_rng_state(gpu_state)
    assert torch.equal(functional.dropout(ones), first)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_has_no_gradient_in_eval_mode(gpu, kind):
    layer, x = kind(2, 2).cuda(), noise(3, 1, 2).cuda()
    layer(x)[0].sum().backward()
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        layer.eval()(x)[0].sum().backward()


def test_division_by_a_number_is_a_multiplication(gpu):
    levels = np.arange(256, dtype=np.float32)
    exact, multiplied, there = levels / 255, levels * (np.float32(1) / np.float32(255)), torch.tensor(levels).cuda()
    assert (exact != multiplied).sum() == 126
    for found in (there / 255, there.byte() / 255, there.clone().div_(255), there / torch.tensor(255.0)):
        assert np.array_equal(found.cpu(), multiplied)
    assert np.array_equal((there / there.new_tensor(255)).cpu(), exact)


@only_pretend
def test_a_bad_index_ends_the_use_of_the_gpu(gpu):
    table = torch.ones(3, 2, device="cuda")
    with pytest.raises(IndexError):
        table[3]
    with pytest.raises(RuntimeError, match="device-side assert"):
        functional.embedding(torch.tensor([3], device="cuda"), table)
    with pytest.raises(RuntimeError, match="device-side assert"):
        table + 1


@only_pretend
def test_convolutions_round_to_ten_bits_unless_told_not_to(gpu):
    x, one = noise(1, 1, 500).cuda(), torch.ones(1, 1, 1, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert 2**-12 < (functional.conv1d(x, one) / x - 1).abs().max() <= 2**-11
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert torch.equal(functional.conv1d(x, one), x)


def repeats(function):
    """Are the function's value and its gradient the same twice?"""
    x = noise(2, 50).cuda().requires_grad_()
    first, second = ((y, *torch.autograd.grad(y.square().sum(), x)) for y in (function(x), function(x)))
    return all(map(torch.equal, first, second))


@only_pretend
def test_sums_in_no_fixed_order_do_not_repeat(gpu):
    twice, thrice = (torch.arange(50, device="cuda").repeat(times) for times in (2, 3))
    assert repeats(lambda x: x.index_select(1, twice)) and repeats(lambda x: x[:, thrice])
    assert repeats(lambda x: x.gather(1, twice.expand(2, -1))) and repeats(lambda x: x.round().cumsum(1))
    assert repeats(lambda x: x.index_add(1, twice[:50], x))
    assert not repeats(lambda x: x.index_select(1, thrice))
    assert not repeats(lambda x: x.gather(1, thrice.expand(2, -1)))
    assert not repeats(lambda x: x.cumsum(1))
    assert not repeats(lambda x: x.new_zeros(2, 5).index_add(1, twice[:50] % 5, x))


@only_pretend
@pytest.mark.parametrize(("deterministic", "benchmark"), [(True, False), (False, False), (True, True)])
def test_a_convolutions_gradient_repeats_only_if_cudnn_is_told_to(gpu, deterministic, benchmark):
    with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic, benchmark=benchmark):
        found = repeats(lambda x: functional.conv1d(x, noise(1, 2, 3).cuda()))
    assert found == (deterministic and not benchmark)


@only_pretend
def test_nothing_is_left_behind_even_after_an_error():
    owners = torch.cuda, torch.accelerator, torch.Tensor, nn.RNNBase, torch.autograd.function.BackwardCFunction
    with pretend_gpu():  # the first use imports more of torch
        pass
    before, generator = [dict(vars(owner)) for owner in owners], torch.Generator
    with pytest.raises(RuntimeError, match="a GPU already"), pretend_gpu():
        x = torch.ones(1, device="cuda")
        pretend_gpu().__enter__()
    assert [dict(vars(owner)) for owner in owners] == before and torch.Generator is generator
    assert not torch.cuda.is_available() and not torch.overrides.has_torch_function((x,)) and x.numpy() == 1
