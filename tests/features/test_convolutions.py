from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import signal
from torch.nn import functional

from wide_stoch_pac import fit, load, verify
from wide_stoch_pac.features.convolutions import PHOTOGRAPHS, RandomConvolutions, WaveletMap, _resample
from wide_stoch_pac.features.maps import FEATURES

NAMES = ["strokes", "outlines", "photographs", "random-convolutions"]


def pictures(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(28, 28), (1, 1, 1), (1, 5, 90), (2, 9, 9), (3, 64, 48), (7, 12, 12)])
def test_any_size_gives_finite_rows_that_ignore_their_batch(name, shape):
    fn, x = FEATURES[name], pictures(4, *shape)
    x[1] = 0.5
    rows = fn(x)
    assert rows.dtype == torch.float32 and rows.isfinite().all() and not rows[1].any()
    assert torch.allclose(rows, torch.cat([fn(one[None]) for one in x]), atol=1e-2)
    assert fn(x.to("meta")).shape == rows.shape


@pytest.mark.parametrize("name", NAMES)
def test_colour_is_seen_at_equal_brightness(name):
    x = pictures(2, 3, 32, 32)
    assert (FEATURES[name](x) - FEATURES[name](x.roll(1, 1))).square().mean() > 1e-3


def test_grey_in_three_channels_amplifies_no_noise():
    x = pictures(3, 1, 32, 32).expand(-1, 3, -1, -1)
    assert torch.allclose(PHOTOGRAPHS(x), PHOTOGRAPHS(x + 1e-7 * pictures(3, 3, 32, 32)), atol=1e-2)


@pytest.mark.parametrize("shape", [(70, 50), (9, 13)])
def test_resampling_is_antialiased_bilinear(shape):
    x = pictures(2, 3, *shape)
    assert torch.allclose(_resample(x, 28), functional.interpolate(x, 28, mode="bilinear", antialias=True), atol=1e-5)


def test_each_plane_has_its_own_complex_modulus():
    fn, planes = WaveletMap(angles=3), pictures(1, 2, 9, 9)
    wavelets = fn._weights[:3] + 1j * fn._weights[3:]
    padded = [np.pad(plane, wavelets.shape[1] // 2, mode="edge") for plane in planes[0].double().numpy()]
    expected = [abs(signal.correlate(plane, wavelet, "valid")) for wavelet in wavelets for plane in padded]
    assert np.allclose(fn._modulus(fn._respond(planes))[0], np.stack(expected, -1), atol=1e-5)


def test_the_half_that_mirroring_drops_repeats_the_other():
    class Whole(WaveletMap):
        def _mirrored(self, block, reflected):
            return block + reflected

    x, options = pictures(5, 3, 28, 28), {"mirror": True, "order": 2, "cells": 4, "fine": "both"}
    half, whole = WaveletMap(**options)(x), Whole(**options)(x)
    assert torch.allclose(half @ half.T / half.shape[1], whole @ whole.T / whole.shape[1], atol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: WaveletMap(align="left"), "unknown alignment"),
        (lambda: WaveletMap(cells=2.5), "cells must be an integer"),
        (lambda: WaveletMap(sigma=float("nan")), "sigma must be a number"),
        (lambda: RandomConvolutions(size=4), "odd"),
        (lambda: replace(RandomConvolutions(), seed=-1), "seed must be"),
        (lambda: WaveletMap()(torch.zeros(3, 784)), "needs images"),
        (lambda: WaveletMap()(torch.zeros(3, 32, 32, 3)), "channels first"),
    ],
)
def test_bad_settings_and_inputs(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_saved_run_rebuilds_its_random_filters(tmp_path):
    x, y = pictures(40, 12, 12), np.arange(40) % 3
    run = fit(x, y, features="random-convolutions", posterior="shaped", hidden="none", epochs=1, draws=40, seed=3)
    run.save(tmp_path / "run")
    expected = replace(FEATURES["random-convolutions"], seed=3)(x)
    assert torch.allclose(load(tmp_path / "run").features(x), expected, atol=1e-4)


def test_the_preset_takes_colour_in_either_order_and_charges_no_tuning(tmp_path):
    y = np.arange(90) % 3
    x = (pictures(90, 10, 14, 3) * 60 + 190 * torch.eye(3)[y][:, None, None]).byte()
    last, first = (
        fit(each, y, preset="tightest", predictor="fixed", networks=2, epochs=4) for each in (x, x.permute(0, 3, 1, 2))
    )
    assert last.certificate.bound == first.certificate.bound < 0.5 and last.certificate.prior_candidates == 1
    last.save(tmp_path / "run")
    assert verify(tmp_path / "run", x, y)
