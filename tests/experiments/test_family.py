import hashlib
import itertools
from dataclasses import fields, replace

import pytest

from wide_stoch_pac.bounds.family import BODIES, FAMILY_CHARGE, FAMILY_SIZE, HEADS, SEEDS, grid_size, off_grid
from wide_stoch_pac.experiments.fixed_rows import tightest_rows
from wide_stoch_pac.experiments.pretrained import RESNET_BLOCKS, RESNET_SIDE
from wide_stoch_pac.features.convolutions import _SECOND_GRID, STROKES, ConvolutionalMap, WaveletMap
from wide_stoch_pac.features.maps import FEATURES
from wide_stoch_pac.fitting.presets import tightest

NOT_OF_THE_PRIOR = {"posterior", "networks", "epochs", "rank", "draws", "prior_candidates", "preset"}


def strays_of_body(features):
    found = FEATURES[features]
    if not isinstance(found, ConvolutionalMap):
        return off_grid(BODIES["untuned"], {"features": features})
    setting = {part.name: getattr(found, part.name) for part in fields(found) if part.init and part.name != "seed"}
    if setting.pop("order", 1) == 2:
        setting |= {"second": "wavelets", "second_grid": _SECOND_GRID}
        setting |= {f"second_{name}": setting[name] for name in ("cells", "power", "highpass")}
    return off_grid(BODIES["wavelets" if isinstance(found, WaveletMap) else "random filters"], setting)


def strays(options, learnt):
    """The names of whatever in these options of `fit` lies outside the family."""
    head = {name: value for name, value in options.items() if name not in NOT_OF_THE_PRIOR}
    search = dict(head.pop("search", {}))
    bodies = [*search.pop("features", []), *([head.pop("features")] if "features" in head else [])]
    if "direct" in head:
        head["link"] = head.pop("direct")
    if head.get("activation") == "abs":
        head["activation"] = "modulus"
    grid = HEADS["learnt" if learnt else "linear" if head["hidden"] == "none" else "hidden layer"]
    assert bodies
    return [*search, *off_grid(grid, head), *itertools.chain(*map(strays_of_body, bodies))]


def test_the_family_is_the_one_that_was_fixed_before_the_search():
    grids = [(name, dict(grid)) for name, grid in (*BODIES.items(), *HEADS.items())]
    assert hashlib.sha256(repr((grids, SEEDS)).encode()).hexdigest()[:16] == "d27c624564c2801f"


def test_the_charge_covers_the_family():
    assert grid_size(HEADS["learnt"]) == len(set(itertools.product(*HEADS["learnt"].values())))
    assert max(FAMILY_SIZE, 2**64) <= FAMILY_CHARGE


@pytest.mark.parametrize("learnt", [False, True])
@pytest.mark.parametrize("shape", [(28, 28), (1, 8, 8), (3, 32, 32), (4, 100, 60)])
def test_every_setting_of_the_preset_is_in_the_family(learnt, shape):
    for rows, classes in itertools.product((8, 500, 12_000, 50_000, 60_000, 10**7), (2, 3, 10, 100)):
        options = tightest(learnt, rows, shape, classes)
        assert not strays(options, learnt) and "prior_candidates" not in options


@pytest.mark.parametrize("row", tightest_rows(), ids=lambda row: row.name)
def test_every_record_is_in_the_family(row):
    options = (row.preset() or {}) | row.options
    learnt = options.pop("prior", None) == "learnt"
    assert not strays(options, learnt)
    if row.pretrained:
        setting = {"side": RESNET_SIDE, "blocks": sum(2 ** (block - 1) for block in RESNET_BLOCKS)}
        assert not off_grid(BODIES["ImageNet ResNet-18"], setting) and options["prior_candidates"] == FAMILY_CHARGE


def test_settings_outside_the_family_are_noticed():
    options = {"hidden": "frozen", "width": 77, "depth": 2, "features": replace(STROKES, sigma=0.9)}
    assert strays(options, learnt=False) == ["width", "depth", "sigma"]
    assert strays({"hidden": "none", "features": "deskew-scattering"}, learnt=False) == ["features"]
