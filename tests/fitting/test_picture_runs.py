"""From a folder of pictures to a certificate, and back."""

import csv
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

from wide_stoch_pac import certify, fit, load, verify
from wide_stoch_pac.bounds.charges import TUNED_CANDIDATES
from wide_stoch_pac.bounds.family import FAMILY_CHARGE
from wide_stoch_pac.data.datasets import load_dataset
from wide_stoch_pac.features import backbones
from wide_stoch_pac.pictures.folders import read_pictures
from wide_stoch_pac.saved.checksums import reseal

QUICK = {"width": 8, "epochs": 1, "draws": 40}
LEARNT = QUICK | {"prior": "learnt", "prior_epochs": 20}


def write(root, pictures, labels):
    for row, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(root / str(label) / f"{row:03}.png")
    return root


def stretched(picture, width, height):
    """As the guide tells a program that feeds an exported file."""
    return picture.resize((width, picture.height), Image.BICUBIC).resize((width, height), Image.BICUBIC)


def tinted(count, seed, size=None):
    """Noise with a green or a red cast, in the order in which a folder gives it."""
    rng, labels = np.random.RandomState(seed), ["grün"] * (count // 2) + ["red"] * (count // 2)
    casts = {"grün": [0, 150, 0], "red": [150, 0, 0]}
    shapes = [(*(size or rng.randint(20, 90, 2)), 3) for _ in labels]
    pairs = zip(shapes, labels, strict=True)
    return [(rng.randint(100, size=shape) + casts[label]).astype(np.uint8) for shape, label in pairs], labels


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write(root / "train", *tinted(60, 0))
    write(root / "test", *tinted(10, 1))
    return root


@pytest.fixture(scope="module")
def run(photos):
    return fit(str(photos), predictor="fixed", width=16, epochs=1, prior_epochs=40)


def test_a_folder_is_certified_saved_and_verified(run, photos, tmp_path):
    assert run.classes == ("grün", "red") and run.facts.data.rows == 60 and run.certificate.bound < 0.3
    assert (run.facts.settings["features"], run.facts.settings["prior"]) == ("photographs", "learnt")
    assert "32 × 32" in run.summary() and "a fact about their source" in run.summary()
    run.save(tmp_path)
    assert run.to_json()["format_version"] == 3 and load(tmp_path).preprocessor == run.preprocessor
    assert verify(tmp_path) and verify(tmp_path, photos).certificate == run.certificate
    assert verify(tmp_path, *tinted(60, 0)).certificate == run.certificate
    assert not verify(tmp_path, write(tmp_path / "other", *tinted(60, 2)))


def test_answers_are_matched_to_files(run, photos):
    answers = run.predict_files(photos / "test")
    assert len(answers) == 10 and all(f"{label}" in name.removeprefix(str(photos)) for name, label in answers.items())
    assert run.predict(photos / "test").tolist() == list(answers.values())
    assert run.predict(list(answers)[::-1]).tolist() == list(answers.values())[::-1]
    assert run.predict(photos / "test/red/009.png").tolist() == ["red"] and run.error(photos) == 0


def test_every_route_gives_the_same_features(run, photos):
    arrays, _ = tinted(10, 1)
    floats = [torch.tensor(each).permute(2, 0, 1) / 255 for each in arrays]
    expected = run.features(photos / "test")
    for given in (arrays, floats, list(map(Image.fromarray, arrays)), ImageFolder(photos / "test")):
        assert torch.equal(run.features(given), expected)
    assert torch.allclose(run.features(arrays[3][None]), expected[3:4], atol=1e-4)
    with pytest.raises(ValueError, match="looks like one picture"):
        run.predict(arrays[0])


@pytest.mark.parametrize("colour", [False, True])
def test_a_folder_of_one_size_is_its_array(tmp_path, colour):
    pictures, y = tinted(30, 0, (9, 12))
    x = np.stack(pictures) if colour else np.stack(pictures)[..., 0]
    options = LEARNT | {"features": "centre", "augment": 1, "prior_epochs": 2}
    files, array = fit(write(tmp_path, x, y), **options), fit(x, y, **options)
    assert files.certificate == array.certificate and files.facts.data == array.facts.data
    assert torch.equal(array.features(tmp_path), files.features(x))
    with pytest.warns(UserWarning, match="brought to their 9 × 12 pixels"):
        assert len(array.predict(tinted(4, 0)[0])) == 4
    for net, given in ((files.net, x), (array.net, tmp_path)):
        with pytest.raises(ValueError, match=f"the prior has seen {len(files.prior_rows)} of"):
            certify(net, given, None if given is tmp_path else y, features="centre")


def test_the_priors_pictures_are_known_at_another_size(run, photos):
    for size in (None, 40):
        with pytest.raises(ValueError, match=f"the prior has seen {len(run.prior_rows)} of"):
            certify(run.net, photos, picture_size=size)
    assert certify(run.net, photos / "test", draws=40).certificate.m == 10


def test_a_given_size_and_mode_are_used_and_nothing_is_inferred(photos):
    run = fit(photos, picture_size=(8, 6), colour=False, features="none", **QUICK)
    assert run.preprocessor.shape == (8, 6) and "a fact about their source" not in run.summary()
    first = stretched(Image.fromarray(tinted(60, 0)[0][0]).convert("L"), 6, 8)
    assert np.allclose(run.features(photos / "train")[0], np.ravel(first) / 255)


def test_options_that_cannot_work(photos):
    with pytest.raises(ValueError, match="several sizes; give the size"):
        fit(photos, features=nn.Flatten())
    for size in (2, 5000, (8, 8, 3)):
        with pytest.raises(ValueError, match="picture_size must be"):
            fit(photos, picture_size=size)
    with pytest.raises(ValueError, match="picture_size is for pictures"):
        fit(np.eye(10), np.arange(10) % 2, picture_size=8)
    with pytest.raises(ValueError, match="not plain pixels"):
        fit(np.random.RandomState(0).randn(10, 6, 6), np.arange(10) % 2, **QUICK).predict(photos)


@pytest.fixture
def timm(monkeypatch):
    """A stand-in for timm, with one small model whose weights follow from `seed`."""

    def create_model(name, pretrained, num_classes):
        torch.manual_seed(fake.seed)
        model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model.pretrained_cfg = {"tag": "v1", "input_size": (3, 12, 12), "mean": (0.4, 0.5, 0.6), "std": (0.2,) * 3}
        return model

    fake = SimpleNamespace(seed=0, create_model=create_model, list_pretrained=lambda: ["tiny.v1"])
    monkeypatch.setitem(sys.modules, "timm", fake)
    backbones._fetch.cache_clear()
    yield fake
    backbones._fetch.cache_clear()


def test_a_backbone_is_saved_by_name_and_digest(timm, photos, tmp_path, monkeypatch):
    run = fit(photos, backbone="timm/tiny", predictor="fixed", width=8, epochs=1, prior_epochs=20)
    assert run.preprocessor.shape == (3, 12, 12) and run.net.sizes[0] == 6
    assert "The backbone tiny.v1 never saw" in run.summary()
    run.save(tmp_path)
    assert load(tmp_path).predict_files(photos) == run.predict_files(photos)
    assert "backbone never saw the rows on which the error was measured" in str(verify(tmp_path, photos))

    timm.seed = 1
    backbones._fetch.cache_clear()
    with pytest.raises(ValueError, match="has other weights here"):
        load(tmp_path)
    assert not verify(tmp_path, photos)

    monkeypatch.setitem(sys.modules, "timm", None)
    backbones._fetch.cache_clear()
    assert verify(tmp_path)
    with pytest.raises(OSError, match="needs timm"):
        load(tmp_path)


def test_a_backbones_features_are_the_models_own(timm, photos):
    run, model = fit(photos, backbone="tiny.v1", features="none", prior="normal", **QUICK), timm.create_model("", 1, 0)
    x = torch.tensor(np.stack(tinted(4, 0, (12, 12))[0])).permute(0, 3, 1, 2) / 255
    assert torch.allclose(run.features(x), model.eval()((x - torch.tensor([[[0.4]], [[0.5]], [[0.6]]])) / 0.2))
    with pytest.raises(ValueError, match=r"did you mean 'tiny\.v1'"):
        fit(photos, backbone="tinny.v1")


@pytest.mark.parametrize(
    "edit", [{"size": [32, 33]}, {"resizing": "crop"}, {"backbone": {"name": "a/b", "digest": ""}}]
)
def test_an_edited_framing_is_refused(run, tmp_path, edit):
    run.save(tmp_path)
    saved = run.to_json()
    saved["preprocessing"]["pictures"] |= edit
    (tmp_path / "certificate.json").write_text(json.dumps(saved))
    reseal(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path)


@pytest.mark.usefixtures("mnist_read_once")
def test_mnist_in_a_folder_pays_for_our_tuning_at_any_size(timm, tmp_path):
    mnist = load_dataset("mnist")
    write(tmp_path, (255 * mnist.x[:80]).round().astype(np.uint8), mnist.y[:80])
    assert read_pictures(tmp_path)[0].shape == (80, 28, 28)
    for options in ({}, {"picture_size": 9}, {"picture_size": 70, "colour": True, "features": "centre"}):
        assert fit(tmp_path, **options, **QUICK).certificate.prior_candidates == TUNED_CANDIDATES
    assert fit(tmp_path, backbone="tiny", prior="normal", **QUICK).certificate.prior_candidates == FAMILY_CHARGE


def test_the_exported_graph_takes_framed_bytes(photos, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = fit(photos, predictor="fixed", picture_size=(6, 8), features="none", width=8, epochs=1)
    run.export(tmp_path / "a.onnx", x=photos / "test")
    pictures = [stretched(Image.fromarray(each), 8, 6) for each in tinted(10, 1)[0]]
    labels = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": np.stack(pictures)})[0]
    assert labels.tolist() == run.predict(photos / "test").tolist()


def test_the_commands(cli, photos, tmp_path):
    options = "--predictor fixed --picture-size 8,10 --colour --features centre --width 8 --epochs 1 --prior learnt"
    status, out, _ = cli("train", photos, "--out", "run", *options.split())
    assert status == 0 and "8 × 10" in out and "test error" in out
    status, out, _ = cli("predict", "run", photos / "test/red/009.png", photos / "test/grün")
    header, *rows = csv.reader(out.splitlines())
    assert header == ["file", "label"] and len(rows) == 6
    assert dict(rows).items() <= load("run").predict_files(photos).items()
    assert cli("verify", "run", "--data", photos)[0] == 0 and cli("verify", "run", "--data", photos / "test")[0] == 1
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    status, _, err = cli("predict", "run", "cut.jpg")
    assert status == 2 and "cut.jpg" in err


def test_a_model_is_fed_the_framed_pictures(photos):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 6, 2))
    run = fit(photos, model=model, picture_size=8, prior="learnt", predictor="fixed", prior_epochs=30, epochs=1)
    assert run.preprocessor.shape == (3, 8, 8) and run.error(photos) < run.certificate.bound < 0.5
