import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from torch import nn

from wide_stoch_pac.data.independence import check_independent
from wide_stoch_pac.features.maps import (
    apply_features,
    centre,
    deskew,
    deskew_images,
    distort,
    identity,
    paper_pixels,
    standardise,
)
from wide_stoch_pac.features.scattering import DESKEWED_SCATTERING, SCATTERING, Scattering

RICH = Scattering(
    order=2,
    scales=3,
    angles=4,
    phases=True,
    lowpass=0.5,
    floor=0.1,
    local_power=0.5,
    centring=0.7,
    highpass=0.5,
    line_centring=0.5,
    taper=0.5,
)
NORMALISED = [standardise, deskew, Scattering(), SCATTERING, DESKEWED_SCATTERING, RICH]
MAPS = [identity, centre, paper_pixels, *NORMALISED]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def images(*shape, seed=0):
    return torch.rand(shape, generator=seeded(seed)) ** 4


def refused(match, call, *args, **options):
    with pytest.raises(ValueError, match=match) as caught:
        call(*args, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("shape", [(28, 28), (3, 17, 22)])
@pytest.mark.parametrize("fn", MAPS)
def test_contract_of_every_map(fn, shape):
    x = images(70, *shape)
    rows = fn(x)
    assert rows.ndim == 2 and len(rows) == 70 and rows.dtype == torch.float32
    assert torch.equal(x, images(70, *shape))
    assert fn(x[:0]).shape == (0, rows.shape[1])
    assert fn(x.to("meta")).shape == rows.shape and fn(x.to("meta")).is_meta
    assert torch.allclose(fn(x[-1:]), rows[-1:], atol=1e-4)
    assert torch.allclose(fn(x.mT.contiguous().mT), rows, atol=1e-4)
    check_independent(fn, x)

    x[::2] = math.nan  # a NaN spreads through any statistic that touches it
    assert torch.equal(fn(x)[1::2], rows[1::2])


@pytest.mark.gpu
@pytest.mark.parametrize("fn", MAPS)
def test_gpu_agrees_with_cpu(fn):
    x = images(70, 28, 28)
    assert torch.allclose(apply_features(fn, x, device="cuda").cpu(), fn(x), atol=1e-3)
    check_independent(fn, x, device="cuda")


@pytest.mark.parametrize("fn", NORMALISED)
def test_normalised_maps_ignore_brightness_and_contrast(fn):
    x = images(4, 20, 20)
    rows = fn(x)
    assert rows.mean(1).abs().max() < 1e-5 and torch.allclose(rows.square().mean(1), torch.ones(4))
    assert torch.allclose(fn(255 * x - 100), rows, atol=1e-3)


@pytest.mark.parametrize("value", [0.0, 0.3, -7.1, 1e20])
@pytest.mark.parametrize("fn", [centre, *NORMALISED])
def test_blank_images_give_zeros(fn, value):
    assert not fn(torch.full((2, 28, 28), value)).any()


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(-30, 30), st.integers(2, 50))
def test_standardise_matches_numpy_at_any_magnitude(exponent, p):
    x = torch.randn(3, p, generator=seeded(p)) * 10.0**exponent
    rows = x.double().numpy()
    assert np.allclose(standardise(x), (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True), atol=1e-5)


def test_paper_pixels():
    assert torch.allclose(paper_pixels(torch.tensor([[0.1307, 0.4388]])), torch.tensor([[0.0, 1.0]]))


def test_deskewing_stands_a_diagonal_upright_in_the_middle():
    x, expected = torch.zeros(2, 1, 11, 15)
    x[0, range(5), range(8, 13)] = 1
    expected[0, 3:8, 7] = 1
    assert torch.allclose(deskew_images(x), expected, atol=1e-5)
    assert torch.allclose(deskew_images(x - 3), expected - 3, atol=1e-5)
    assert torch.allclose(
        deskew_images(torch.stack([x, 2 * x], 1)), torch.stack([expected, 2 * expected], 1), atol=1e-5
    )


def test_resizing_gives_bars_of_any_height_the_same_height():
    x = torch.zeros(2, 40, 30)
    x[0, 2:18, 4:10] = x[1, 5:37, 20:26] = 1
    heights = deskew_images(x, resize=True).amax(2).sum(1)
    assert torch.allclose(heights, torch.tensor(8 * math.sqrt(12)), rtol=0.02)  # a bar with a std of 40 / 5


def test_deskewing_keeps_the_ink_of_a_dot_and_of_a_horizontal_line():
    x = torch.zeros(2, 12, 12)
    x[0, 1, 9] = x[1, 2, 3:9] = 1
    assert torch.allclose(deskew_images(x).sum((1, 2)), x.sum((1, 2)))


@pytest.mark.parametrize("fn", [deskew, SCATTERING, functools.partial(distort, generator=seeded())])
@pytest.mark.parametrize("shape", [(5, 784), (5, 1, 1, 28, 28), (5, 0, 28)])
def test_image_maps_refuse_other_shapes(fn, shape):
    refused("needs images of shape", fn, torch.zeros(shape))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool, torch.float16, torch.float64])
@pytest.mark.parametrize("fn", [identity, centre])
def test_apply_converts_any_real_dtype(fn, dtype):
    x = (images(10, 3, 3) * 99).to(dtype)
    assert torch.equal(apply_features(fn, x, device="cpu", batch_size=4), fn(x.float()))


def test_apply_identity_copies_nothing():
    x = images(10, 3, 3)
    assert apply_features(identity, x, device="cpu").data_ptr() == x.data_ptr()


def test_apply_protects_the_data_and_accepts_numpy():
    x = images(10, 2, 3)
    rows = apply_features(lambda chunk: chunk.mul_(2).double().numpy()[:, ::-1], x, device="cpu", batch_size=3)
    assert torch.equal(x, images(10, 2, 3)) and torch.equal(rows, 2 * x.flip(1).flatten(1))


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: functools.partial(m.forward)])
def test_apply_freezes_a_module_and_restores_each_mode(wrap):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Dropout().eval()).double()
    x = images(10, 4)
    rows = apply_features(wrap(module), x, device="cpu")
    with pytest.raises(RuntimeError):
        apply_features(wrap(module), x[:, :3], device="cpu")
    assert [part.training for part in module.modules()] == [True, True, True, True, False]
    assert module[1].num_batches_tracked == 0 and not rows.requires_grad
    assert torch.equal(rows, module.eval()(x.double()).float())


def test_apply_feeds_a_module_on_its_own_device():
    class Spy(nn.Linear):
        def forward(self, x):
            return torch.full((len(x), 1), float(x.is_meta))

    assert apply_features(Spy(4, 1, device="meta"), images(3, 4), device="cpu").all()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[:1], "a row for each"),
        (lambda x: x.sum(), "a row for each"),
        (lambda x: x[:, :0], "a row for each"),
        (lambda x: (x, x), "returned tuple"),
        (lambda x: x * 1j, "real numbers"),
        (lambda x: x @ x.T, "same number"),
        (lambda x: 1 / (x - 20), "example 6 are NaN or infinite"),
        (lambda x: (15 - x).sqrt(), "example 5 are NaN or infinite"),
    ],
)
def test_apply_refuses_bad_output(fn, message):
    refused(message, apply_features, fn, torch.arange(30.0).view(10, 3), device="cpu", batch_size=4)


def test_apply_refuses_bad_input():
    refused("example 1 ", apply_features, identity, torch.tensor([[0], [1e300]], dtype=torch.float64), device="cpu")
    refused("must be real", apply_features, centre, torch.ones(2, 2) * 1j, device="cpu")
    refused("batch_size", apply_features, centre, torch.ones(2, 2), device="cpu", batch_size=0)
    refused("at least one example", check_independent, centre, torch.ones(0, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.std(),
        lambda x: x / x.max(),
        lambda x: x.cumsum(0),
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: torch.cat([100 * x, x - x.mean(0)], 1),
        nn.BatchNorm1d(6, track_running_stats=False),
    ],
)
def test_batch_statistics_are_caught(fn):
    refused("depend on the others", check_independent, fn, images(100, 6))


def test_randomness_is_caught():
    refused("two answers", check_independent, lambda x: nn.functional.dropout(x), images(100, 60))


@pytest.mark.parametrize("m", [1, 2, 50])
def test_rounding_in_a_deep_network_is_let_through(m):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [part for _ in range(30) for part in (nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU())]
    check_independent(nn.Sequential(*layers), images(m, 128))


@pytest.mark.parametrize("shape", [(6, 28, 28), (6, 3, 9, 14)])
def test_distort(shape):
    x = images(1, *shape[1:]).expand(shape)
    result = distort(x, seeded())
    assert result.shape == shape and x.min() <= result.min() and result.max() <= x.max()
    assert torch.equal(result, distort(x, seeded())) and not torch.equal(result, distort(x, seeded(1)))
    assert torch.pdist(result.flatten(1)).min() > 0
    assert torch.allclose(distort(x, seeded(), strength=0), x, atol=1e-5)
    assert distort(x.to("meta"), seeded()).is_meta
    refused("strength", distort, x, seeded(), strength=math.nan)


@pytest.mark.parametrize(
    ("scattering", "shape", "p"),
    [
        (Scattering(), (28, 28), 784),
        (Scattering(), (3, 32, 32), 3 * 16 * 64),
        (Scattering(phases=True), (28, 28), (16 + 32) * 49),
        (SCATTERING, (8, 8), 24 * 4),
        (DESKEWED_SCATTERING, (28, 28), 24 * 49),
        (Scattering(lowpass=1), (28, 28), 17 * 49),
        (Scattering(order=2), (28, 28), (16 + 32) * 49),
        (Scattering(stride=3, margin=2), (28, 28), 16 * 64),
    ],
)
def test_scattering_sizes(scattering, shape, p):
    assert scattering(images(2, *shape)).shape == (2, p)


def test_scattering_features_follow_the_recipe():
    x = images(1, 28, 28)
    blocks = [np.sqrt(block[0, 0].double().numpy()) for block in Scattering().coefficients(x).values()]
    blocks = [block - block.mean(0) for block in blocks]
    assert np.allclose(Scattering()(x)[0], np.concatenate([block.ravel() / block.std() for block in blocks]), atol=1e-4)


@pytest.mark.parametrize("s", [SCATTERING, DESKEWED_SCATTERING])
def test_tuned_features_follow_the_recipe(s):
    x, expected = images(1, 28, 36), []
    for path, block in s.coefficients(x).items():
        u = block[0, 0].double().numpy()
        u = (u + s.floor * u.mean()) ** s.power
        u /= ((u**2).mean(0) + 0.2 * (u**2).mean()) ** (s.local_power / 2)
        u -= s.centring * u.mean(0)
        if path == "phases":
            u = np.concatenate([phase - phase.mean(0) / 2 for phase in np.split(u, 4)])
        blur = 1.7 * s.pool_sigma / s.stride
        profile = stats.norm.pdf(np.arange(-10, 11), scale=blur)
        u -= s.highpass * ndimage.convolve(u, np.outer(profile, profile)[None], mode="constant")
        u -= s.line_centring * u.mean(2, keepdims=True)
        u -= s.line_centring * u.mean(1, keepdims=True) / 2
        r, c = (np.linspace(-1, 1, 2 * n + 1)[1::2] for n in u.shape[1:])
        u *= np.exp(-s.taper * np.add.outer(r**2 / 2, c**2))
        expected.append((u - u.mean()).ravel() / np.linalg.norm(u - u.mean()))
    expected = np.concatenate(expected)
    assert np.allclose(s(x)[0], expected / expected.std(), atol=1e-4)


def test_scattering_turns_with_the_image():
    x, scattering = images(2, 28, 28), Scattering(subsample=False)
    turned = scattering(x).view(2, 2, 8, 7, 7).rot90(1, (3, 4)).roll(4, 2)
    assert torch.allclose(scattering(x.rot90(1, (1, 2))), turned.flatten(1), atol=1e-3)


def test_scattering_treats_channels_alike():
    x = images(2, 3, 16, 16)
    for path, block in RICH.coefficients(x).items():
        assert torch.allclose(block, torch.cat([RICH.coefficients(plane)[path] for plane in x.unbind(1)], 1), atol=1e-6)


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Scattering)])
def test_every_scattering_field_has_an_effect(field):
    base = dataclasses.replace(RICH, deskew=field == "resize")
    old, special = getattr(base, field), {"order": 1, "margin": 3}
    new = not old if isinstance(old, bool) else special.get(field, old + 1 if isinstance(old, int) else 1.2 * old)
    x = images(1, 20, 20)
    before, after = base(x), dataclasses.replace(base, **{field: new})(x)
    assert after.isfinite().all() and (before.shape != after.shape or not torch.allclose(before, after, atol=1e-3))


@pytest.mark.parametrize(
    "options",
    [{"order": 3}, {"scales": 1, "order": 2}, {"angles": 2.5}, {"power": math.nan}, {"stride": 0}, {"resize": True}],
)
def test_bad_scattering_constants(options):
    refused(f"Scattering's {next(iter(options))} must be", Scattering, **options)


def test_scattering_refuses_small_or_channels_last_images():
    refused("channels before rows", SCATTERING, torch.zeros(2, 28, 28, 3))
    refused("fewer scales", Scattering(scales=6), torch.zeros(2, 28, 28))
