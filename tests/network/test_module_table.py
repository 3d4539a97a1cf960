"""Ordinary modules are accepted, start afresh, and are one function however they are called."""

import copy
import json
from collections import namedtuple
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torchvision import models
from torchvision.models.swin_transformer import SwinTransformerBlockV2

from wide_stoch_pac import fit, load, stochastic, verify
from wide_stoch_pac.base.doubts import gathering_doubts, raised_doubts
from wide_stoch_pac.base.runtime import torch_stream
from wide_stoch_pac.network.modules.conversion import module_at_prior

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*enable_nested_tensor")


class Calling(nn.Module):
    """Layers, and a function of them and the input."""

    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, x):
        return self.call(*self.layers, x)


def then_head(make, call=lambda layer, x: layer(x)):
    return lambda: nn.Sequential(Calling(call, make()), nn.Flatten(), nn.LazyLinear(2))


def layer(kind, *args, **options):
    return then_head(partial(kind, *args, **options))


def recurrent(kind, **options):
    return then_head(partial(kind, 4, 3, batch_first=True, **options), lambda cell, x: cell(x)[0])


def attention(**options):
    make = partial(nn.MultiheadAttention, 4, 2, batch_first=True, **options)
    return then_head(make, lambda attend, x: attend(x, x, x, key_padding_mask=padding(x))[0])


def padding(x):
    """Each row has a length of its own, of at least one step."""
    return torch.arange(4) > (x[:, 0, :3] > 0).sum(1, keepdim=True)


def encoder(call, **options):
    return then_head(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options), 1), call
    )


def wrapped(wrap, inputs=8, outputs=8, **options):
    return lambda: nn.Sequential(nn.Linear(4, inputs), wrap(nn.Linear(inputs, outputs), **options), nn.LazyLinear(2))


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def symmetric(linear):
    return parametrize.register_parametrization(linear, "weight", Symmetric())


def compiled_in_place(module):
    module.compile()
    return module


def padded(encode, x):
    return encode(x, src_key_padding_mask=padding(x))


def biased(encode, x):
    return encode(x, mask=-(torch.arange(4.0) - torch.arange(4.0)[:, None]).abs())


ROW, STEPS, PICTURE, VOLUME, TOKENS, PHOTO = (4,), (4, 4), (4, 4, 4), (4, 2, 2, 2), (6,), (3, 32, 32)
ACTIVATIONS = "CELU ELU GELU GLU Hardswish Hardtanh LogSigmoid Mish PReLU RReLU SELU SiLU Softplus AlphaDropout"
LAYERS = {
    **{name: (layer(getattr(nn, name)), ROW) for name in ACTIVATIONS.split()},
    "ReLU in place": (layer(nn.ReLU, inplace=True), ROW),
    "Bilinear": (then_head(partial(nn.Bilinear, 4, 4, 3), lambda both, x: both(x, x)), ROW),
    "Conv1d": (layer(nn.Conv1d, 4, 2, 3, padding="same", padding_mode="circular"), STEPS),
    "Conv2d": (layer(nn.Conv2d, 4, 4, 2, groups=2, dilation=2, bias=False), PICTURE),
    "Conv3d": (layer(nn.Conv3d, 4, 2, 2), VOLUME),
    "ConvTranspose2d": (layer(nn.ConvTranspose2d, 4, 2, 2, stride=2), PICTURE),
    "LazyConv2d": (layer(nn.LazyConv2d, 2, 3), PICTURE),
    "BatchNorm1d": (layer(nn.BatchNorm1d, 4, momentum=None, affine=False), ROW),
    "LazyBatchNorm1d": (layer(nn.LazyBatchNorm1d), ROW),
    "SyncBatchNorm": (layer(nn.SyncBatchNorm, 4), PICTURE),
    "InstanceNorm2d": (layer(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True), PICTURE),
    "LazyInstanceNorm1d": (layer(nn.LazyInstanceNorm1d), STEPS),
    "GroupNorm": (layer(nn.GroupNorm, 2, 4), PICTURE),
    "LayerNorm": (layer(nn.LayerNorm, 4, bias=False), STEPS),
    "RMSNorm": (layer(nn.RMSNorm, 4), STEPS),
    "LocalResponseNorm": (layer(nn.LocalResponseNorm, 2), PICTURE),
    "AdaptiveMaxPool2d": (layer(nn.AdaptiveMaxPool2d, 3), PICTURE),
    "LPPool2d": (layer(nn.LPPool2d, 2, 2), PICTURE),
    "Dropout2d": (layer(nn.Dropout2d), PICTURE),
    "Upsample": (layer(nn.Upsample, scale_factor=2, mode="bilinear"), PICTURE),
    "PixelShuffle": (layer(nn.PixelShuffle, 2), PICTURE),
    "Unfold": (layer(nn.Unfold, 2), PICTURE),
    "Embedding": (layer(nn.Embedding, 9, 3, padding_idx=0), TOKENS),
    "Embedding, max_norm": (layer(nn.Embedding, 9, 3, max_norm=1.0), TOKENS),
    "Embedding, sparse": (layer(nn.Embedding, 9, 3, sparse=True), TOKENS),
    "EmbeddingBag": (layer(nn.EmbeddingBag, 9, 3, mode="max"), TOKENS),
    "RNN": (recurrent(nn.RNN, nonlinearity="relu"), STEPS),
    "GRU": (recurrent(nn.GRU, bidirectional=True), STEPS),
    "LSTM": (recurrent(nn.LSTM, num_layers=2, dropout=0.5, proj_size=2), STEPS),
    "GRUCell": (layer(nn.GRUCell, 4, 3), ROW),
    "MultiheadAttention": (attention(), STEPS),
    "MultiheadAttention, more keys": (attention(add_bias_kv=True, add_zero_attn=True), STEPS),
    "TransformerEncoder, padded": (encoder(padded), STEPS),
    "TransformerEncoder, additive mask": (encoder(biased, norm_first=True, activation="gelu"), STEPS),
    "Transformer": (then_head(partial(nn.Transformer, 4, 2, 1, 1, 8, batch_first=True), lambda t, x: t(x, x)), STEPS),
    "weight_norm": (wrapped(parametrizations.weight_norm), ROW),
    "older weight_norm": (wrapped(nn.utils.weight_norm), ROW),
    "spectral_norm": (wrapped(parametrizations.spectral_norm, 40), ROW),
    "older spectral_norm": (wrapped(nn.utils.spectral_norm, 40), ROW),
    "orthogonal": (wrapped(parametrizations.orthogonal), ROW),
    "orthogonal, oblong": (wrapped(parametrizations.orthogonal, 8, 3), ROW),
    "orthogonal, no base": (wrapped(parametrizations.orthogonal, 3, 8, use_trivialization=False), ROW),
    "a parametrisation of one's own": (wrapped(symmetric), ROW),
    "compiled": (lambda: torch.compile(wrapped(copy.copy)()), ROW),
    "compiled part": (wrapped(torch.compile), ROW),
    "compiled in place": (wrapped(compiled_in_place), ROW),
    "DataParallel": (lambda: nn.DataParallel(wrapped(copy.copy)()), ROW),
}


def from_timm(name, **options):
    return partial(timm.create_model, name, num_classes=2, **options), PHOTO


SWIN = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2,), "num_heads": (2,)}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
FAMILIES = {
    "torchvision ShuffleNet": (partial(models.ShuffleNetV2, [1, 1, 1], [4, 8, 8, 8, 8], 2), PHOTO),
    "torchvision MobileNet": (partial(models.MobileNetV2, 2, 0.25, [[2, 16, 2, 2]]), PHOTO),
    "torchvision ViT": (partial(models.VisionTransformer, 32, 8, 1, 2, 8, 8, num_classes=2), PHOTO),
    "torchvision Swin V2": (
        partial(models.SwinTransformer, [4, 4], 8, [2], [2], [7, 7], num_classes=2, block=SwinTransformerBlockV2),
        PHOTO,
    ),
    "timm ResNet, blurred": from_timm("resnetblur18", layers=(1, 1, 1, 1), channels=(8, 8, 8, 8)),
    "timm ConvNeXt V2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8)),
    "timm DeiT, distilled": from_timm("deit_tiny_distilled_patch16_224", **VIT),
    "timm EVA, rotary": from_timm("eva02_tiny_patch14_224", **VIT),
    "timm Swin V2": from_timm("swinv2_tiny_window8_256", **SWIN),
}
TABLE = LAYERS | FAMILIES


def rows_of(shape, rows):
    generator = torch.Generator().manual_seed(0)
    if shape is TOKENS:
        return torch.randint(9, (rows, *shape), generator=generator)
    return torch.randn(rows, *shape, generator=generator)


def with_a_past(build, x):
    """An instance whose weights and statistics have moved."""
    module = build()
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        module(x.clone())
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
        module(x.clone())
    return module


@pytest.mark.parametrize("name", TABLE)
def test_a_module_starts_afresh_and_is_one_function(name):
    torch.manual_seed(0)
    build, shape = TABLE[name]
    x = rows_of(shape, 4)
    with gathering_doubts():
        net, used = stochastic(build, x), stochastic(with_a_past(build, x), x)
        assert not raised_doubts()
    assert net.prior_digest() == used.prior_digest() and net.sizes[-1] == 2

    drawn = net.draw(torch_stream("test", 0))
    with torch.no_grad():
        counted = drawn(x.flatten(1).float())
    served = drawn[0].module.requires_grad_()(x.clone())
    assert counted.std(0).min() > 0 and torch.allclose(served, counted, rtol=1e-4, atol=1e-5)
    net(x.flatten(1).float()).sum().backward()
    assert all(array.mean.grad is None or array.mean.grad.to_dense().isfinite().all() for array in net.layers)


@dataclass
class Result:
    states: torch.Tensor
    scores: torch.Tensor


def ending(finish, head=lambda: nn.Linear(6, 2), *more):
    """`finish` takes the head, any `more` layers, and a state for each of four steps."""

    def call(first, *rest):
        return finish(*rest[:-1], first(rest[-1]).tanh())

    return lambda: Calling(call, nn.Linear(4, 6), head(), *(make() for make in more))


def last(head, states):
    return head(states[:, -1])


def tied():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16, 2), nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    module[4].weight = module[2].weight
    return module


def highest(scores):
    return scores.argmax(1)


ONE, Pair = partial(nn.Linear, 6, 1), namedtuple("Pair", "logits aux_logits")
# Each has a builder, whether its last layer is Gaussian given the rest, and how its author reads a label off it.
ENDINGS = {
    "tuple": (ending(lambda head, s: (last(head, s), s)), True, lambda out: highest(out[0])),
    "features first": (ending(lambda head, s: (s[:, -1], last(head, s))), True, lambda out: highest(out[1])),
    "dict": (ending(lambda head, s: {"a": s[:, 0, :2], "logits": last(head, s)}), True, lambda o: highest(o["logits"])),
    "dataclass": (ending(lambda head, s: Result(s, last(head, s))), True, lambda out: highest(out.scores)),
    "object": (ending(lambda head, s: SimpleNamespace(logits=last(head, s))), True, lambda out: highest(out.logits)),
    "a second head": (
        ending(
            lambda head, aux, s: Pair(last(head, s), aux(s[:, 0])), partial(nn.Linear, 6, 2), partial(nn.Linear, 6, 2)
        ),
        True,
        lambda out: highest(out.logits),
    ),
    "one logit": (ending(last, ONE), False, lambda out: out[:, 0] > 0),
    "one logit, squeezed": (ending(lambda head, s: last(head, s).squeeze(), ONE), False, lambda out: out > 0),
    "one probability": (ending(lambda head, s: last(head, s).sigmoid()[:, 0], ONE), False, lambda out: out > 0.5),
    "every step, then the last": (ending(lambda head, s: head(s)[:, -1]), False, highest),
    "every step, then a vote": (ending(lambda head, s: head(s).softmax(2).mean(1)), False, highest),
    "temperature": (ending(lambda head, s: last(head, s) / 0.5), False, highest),
    "convolution": (ending(lambda head, s: head(s.mT).amax(2), partial(nn.Conv1d, 6, 2, 1)), False, highest),
    "parametrised": (ending(last, lambda: parametrizations.orthogonal(nn.Linear(6, 2))), False, highest),
    "tied": (tied, False, highest),
}
EXPORTED = ("one probability", "parametrised")  # the others differ in nothing that an export sees
QUICK = {"prior_epochs": 6, "prior_lr": 0.05, "epochs": 1, "device": "cpu"}


def sequences(rows, seed=0):
    rng = np.random.RandomState(seed)
    y = rng.randint(2, size=rows)
    return (rng.normal(size=(rows, 4, 4)) + 2 * y[:, None, None] - 1).astype(np.float32), y


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending_is_certified_as_its_author_reads_it(name, tmp_path):
    (build, has_head, label), (x, y), (new_x, new_y) = ENDINGS[name], sequences(200), sequences(300, seed=1)
    run = fit(x, y, model=build(), predictor="fixed", networks=1, **QUICK)
    assert ("head" in run.net.weights()) == has_head
    assert run.error(new_x, new_y) < run.certificate.bound < 0.3
    run.save(tmp_path / "run")
    assert verify(tmp_path / "run") and verify(tmp_path / "run", x, y, model=build).certificate
    own = load(tmp_path / "run", model=build, device="cpu").module()[0].module
    assert np.array_equal(label(own(torch.as_tensor(new_x))), run.predict(new_x))
    if name in EXPORTED:
        assert run.export(tmp_path / "model.onnx", x=new_x).margin_used < 0.5


def test_a_module_that_is_all_body_learns_and_is_sampled_with_no_noise_but_its_weights():
    build, (x, y) = ENDINGS["one logit"][0], sequences(200)
    run = fit(x, y, model=build, prior="normal", epochs=60, draws=2000, device="cpu")
    assert run.certificate.bound < 0.4
    stream, net = torch_stream("test", 0), stochastic(build, torch.as_tensor(x), scale=2.0)
    row, draws = torch.as_tensor(x[:1]), 200
    sampled = net.fresh(row.expand(draws, 4, 4), stream).diff()[:, 0]
    brute = torch.cat([net.draw(stream)[0].module(row)[:, 0] for _ in range(draws)])
    assert abs(sampled.mean() - brute.mean()) < 5 * ((sampled.var() + brute.var()) / draws).sqrt()
    assert abs((sampled.std() / brute.std()).log()) < 5 / draws**0.5
    with pytest.raises(ValueError, match="ends in another way"):
        fit(x, y, model=build, posterior="shaped")


def test_a_logit_within_rounding_of_zero_is_a_mistake():
    x, y = sequences(100)
    tiny = Calling(lambda head, x: 1e-9 * head(x.flatten(1)), nn.Linear(16, 1))
    nn.init.ones_(tiny.layers[0].weight)
    run = fit(x, y, model=tiny, pretrained=True, predictor="fixed", epochs=0)
    assert run.error(x, y) < 0.05 and run.certificate.errors == 100


@pytest.mark.parametrize(
    "name", ["TransformerEncoder, padded", "Embedding, max_norm", "Embedding, sparse", "orthogonal, oblong"]
)
def test_the_layers_that_act_otherwise_in_training_verify(name, tmp_path):
    build, shape = TABLE[name]
    x = rows_of(shape, 200)
    y = (x.flatten(1)[:, 0] > x.float().mean()).long()
    run = fit(x, y, model=build, predictor="fixed", networks=1, **QUICK | {"prior_epochs": 15})
    assert run.certificate.bound < 0.45
    run.save(tmp_path / "run")
    assert verify(tmp_path / "run", x, y, model=build).certificate
    own = load(tmp_path / "run", model=build, device="cpu").module()[0].module
    with torch.no_grad():
        assert np.array_equal(own(x).argmax(1), run.predict(x))
    assert np.array_equal(own.requires_grad_()(x).argmax(1), run.predict(x))


def test_a_transformer_with_a_mask_of_its_own_is_exported(tmp_path):
    x, y = sequences(40)
    run = fit(x, y, model=TABLE["TransformerEncoder, additive mask"][0], predictor="fixed", networks=1, **QUICK)
    assert run.export(tmp_path / "model.onnx", x=x).margin_used < 0.5


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_run_from_before_format_3_keeps_the_kernels_that_it_was_counted_with():
    build, x = TABLE["TransformerEncoder, padded"][0], rows_of(STEPS, 8)
    net, padded_steps = stochastic(build, x), {}
    for unfused in (True, False):
        layout = replace(net.architecture(), module=replace(net.plan, unfused=unfused))
        with torch.no_grad():
            padded_steps[unfused] = module_at_prior(layout, net.tensors(), build)[0](x)[padding(x)]
    assert padded_steps[True].all() and not padded_steps[False].any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot trace")
def test_a_traced_part_is_refused_only_if_it_has_weights():
    x = rows_of(ROW, 4)
    assert stochastic(nn.Sequential(torch.jit.trace(nn.Tanh(), x), nn.Linear(4, 2)), x).sizes == (4, 4, 2)
    for module in (traced := torch.jit.trace(nn.Linear(4, 4), x), nn.Sequential(traced, nn.Linear(4, 2))):
        with pytest.raises(ValueError, match="hides its layers"):
            stochastic(module, x)


def test_a_saved_run_of_one_probability_opens_whole():
    folder, (x, y) = Path(__file__).parents[1] / "format_3" / "one_probability", sequences(200)
    stated, build = json.loads((folder / "certificate.json").read_text()), ENDINGS["one probability"][0]
    run = load(folder, model=build, device="cpu")
    assert run.record.to_json()["network"] == stated["network"]
    assert verify(folder, x, y, model=build).certificate.errors == run.certificate.errors
