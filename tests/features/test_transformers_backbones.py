"""Backbones from transformers, built at random, against transformers' own way of running them."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from wide_stoch_pac import fit, load, verify
from wide_stoch_pac.base import mapped
from wide_stoch_pac.base.streaming import StreamedRows
from wide_stoch_pac.experiments.embedding_work import embedding_pictures, embedding_texts
from wide_stoch_pac.features import cache, model_folders, text_backbone
from wide_stoch_pac.features.cache import reusing_embeddings
from wide_stoch_pac.features.maps import identity
from wide_stoch_pac.features.picture_backbone import PictureBackbone, picture_backbone
from wide_stoch_pac.features.text_backbone import TextBackbone

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = SIZES | {"image_size": 12, "patch_size": 4, "initializer_range": 0.5}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
TEXTS = ["a b c", "", "f", "c b a", "a b c d e f " * 9, "日本語 b", "d d d d d"]
LABELS = np.arange(60) % 2
PIXELS = (np.random.RandomState(0).randint(100, size=(60, 12, 12, 3)) + 150 * np.eye(3)[LABELS, None, None]).astype(
    "u1"
)
QUICK = {"predictor": "fixed", "width": 8, "epochs": 1, "prior_epochs": 20, "networks": 1}
FIXTURE = Path(__file__).parents[1] / "format_3" / "backbone"


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    """No folder has been seen, and there is no hub."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(model_folders, "_OPENED", {})
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("the hub was asked"))


def saved(folder, kind, head=transformers.AutoModel, seed=0, **config):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = head.from_config(transformers.AutoConfig.for_model(kind, **config)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def for_pictures(folder, kind="dinov2", **config):
    constants = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1], "size": {"height": 12, "width": 12}}
    (processor := transformers.ViTImageProcessor(**constants)).save_pretrained(folder)
    return saved(folder, kind, **config or PATCHES), processor


def for_texts(folder, kind="bert", **config):
    tokeniser = transformers.BertTokenizer(vocab={word: place for place, word in enumerate(WORDS)})
    tokeniser.save_pretrained(folder)
    return saved(folder, kind, vocab_size=len(WORDS), **config or SIZES | {"max_position_embeddings": 20}), tokeniser


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def with_steps(folder, *kinds):
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds, 1))]
    pairs = zip(paths, ["Transformer", *kinds], strict=True)
    write_json(folder / "modules.json", [{"path": a, "type": f"sentence_transformers.models.{b}"} for a, b in pairs])


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("dinov2", PATCHES, lambda output: output.last_hidden_state[:, 0]),
        ("vit", PATCHES, lambda output: output.last_hidden_state[:, 0]),
        (
            "resnet",
            {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
            lambda output: output.last_hidden_state.mean((2, 3)),
        ),
    ],
)
def test_a_pictures_features_are_the_models_own(tmp_path, kind, config, expected):
    model, processor = for_pictures(tmp_path, kind, **config)
    backbone, x = picture_backbone(str(tmp_path)), torch.from_numpy(PIXELS[:4]).permute(0, 3, 1, 2) / 255
    theirs = expected(model(**processor(list(PIXELS[:4]), return_tensors="pt")))
    assert backbone.size == (12, 12) and torch.allclose(backbone.before(identity)(x), theirs, atol=1e-5)
    backbone.check((20, 16))


def test_a_run_holds_no_path_and_finds_a_folder_that_has_moved(tmp_path, monkeypatch, cli):
    for_pictures(folder := tmp_path / "secret-client" / "encoder")
    run = fit(PIXELS, LABELS, backbone=folder, cache=folder.parent / "cache", **QUICK)
    assert "The backbone encoder never saw" in run.summary() and "the folder encoder" in run.summary()
    run.save("run")
    assert not any(b"secret-client" in file.read_bytes() for file in Path("run").iterdir())
    model_folders._OPENED.clear()  # as in a new process
    assert (load("run").predict(PIXELS) == run.predict(PIXELS)).all()

    folder.rename(moved := tmp_path / "moved")
    with pytest.raises(OSError, match="not found here; give the folder"):
        load("run")
    with monkeypatch.context() as patch:
        patch.setenv("WIDE_STOCH_PAC_BACKBONES", str(moved))
        np.savez("data.npz", x=PIXELS, y=LABELS)
        assert cli("verify", "run", "--data", "data.npz")[0] == 0
    assert verify("run", PIXELS, LABELS, backbone=moved).certificate == run.certificate
    moved.rename(moved := tmp_path / "again")
    assert load("run", backbone=moved).certificate == load("run").certificate

    edit_json(moved / "preprocessor_config.json", image_mean=[0.5] * 3)
    with pytest.raises(ValueError, match="has other weights or settings"):
        load("run")
    assert not verify("run", PIXELS, LABELS) and verify("run")


def test_a_search_embeds_each_picture_once_and_a_second_fit_reads_the_cache(tmp_path):
    for_pictures(tmp_path)
    seen, network = [], PictureBackbone.named(tmp_path)._network()
    hook = network.register_forward_pre_hook(lambda _, given: seen.extend(each for each in given[0] if each.any()))

    def fitted(**options):
        seen.clear()
        return fit(PIXELS, LABELS, backbone=tmp_path, search={"ratio": [1, 2]}, **QUICK, **options), len(seen)

    (plain, once), (_, cold), (warm, checked) = fitted(), *(fitted(cache=tmp_path / "cache") for _ in range(2))
    hook.remove()
    planning = 2  # each candidate's size is worked out from one picture
    assert once == cold == len(PIXELS) + planning and checked - planning == len(list(tmp_path.glob("cache/*/*"))) < 5
    assert warm.certificate == plain.certificate
    assert "forged the cache" in warm.summary() and "cache" not in plain.summary()


@pytest.mark.parametrize("kind", ["pictures", "texts"])
def test_embeddings_that_would_fill_the_memory_are_streamed_from_the_cache(kind, tmp_path, monkeypatch):
    (for_pictures if kind == "pictures" else for_texts)(tmp_path)
    x = PIXELS if kind == "pictures" else [" ".join(WORDS[5 + n % 6] for n in row) for row in PIXELS[:, :, 0, 0]]
    options = QUICK | {"prior": "learnt", "prior_epochs": 1, "backbone": tmp_path, "cache": tmp_path / "cache"}
    expected = fit(x, LABELS, **options)
    monkeypatch.setattr(mapped, "LARGE", 100)
    monkeypatch.setattr(mapped, "BLOCK", 400)
    monkeypatch.setattr(mapped, "usable_memory", lambda: 400)
    run = fit(x, LABELS, **options)
    assert run.to_json() == expected.to_json() and isinstance(run.features(x), StreamedRows)
    run.save(tmp_path / "run")
    assert verify(tmp_path / "run", x, LABELS)


def test_verify_exposes_a_cache_that_was_forged_to_give_the_labels_away(tmp_path, monkeypatch):
    for_pictures(tmp_path)
    labels = np.random.RandomState(0).permutation(LABELS)
    backbone, x = PictureBackbone.named(tmp_path), torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
    with monkeypatch.context() as patch, reusing_embeddings(tmp_path / "cache"):
        patch.setattr(backbone._network(), "forward", lambda _: torch.eye(8)[labels])
        backbone.before(identity)(x)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "agree", lambda *_: True)  # as if the one row that is checked had been left true
        run = fit(PIXELS, labels, backbone=tmp_path, cache=tmp_path / "cache", **QUICK)
    run.save(tmp_path / "run")
    with reusing_embeddings(tmp_path / "cache"):
        assert run.certificate.bound < 0.4 and not verify(tmp_path / "run", PIXELS, labels)
    with pytest.warns(UserWarning, match="disagrees with the backbone"):
        assert fit(PIXELS, labels, backbone=tmp_path, cache=tmp_path / "cache", **QUICK).certificate.bound > 0.5


def test_a_name_on_the_hub_is_pinned_to_its_revision_and_only_data_is_fetched(tmp_path, monkeypatch):
    first, later, asked = "a" * 40, "b" * 40, []
    for_pictures(tmp_path / first)
    for_pictures(tmp_path / later, seed=1, **PATCHES)

    def download(name, revision, allow_patterns, **_):
        asked.append((name, revision))
        assert not any(pattern.endswith((".py", "*")) for pattern in allow_patterns)
        return tmp_path / (revision or (later if len(asked) > 1 else first))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    fit(PIXELS, LABELS, backbone="someone/encoder", **QUICK).save(tmp_path / "run")
    assert load(tmp_path / "run").preprocessor.framing.backbone.revision == first
    assert set(asked[1:]) == {("someone/encoder", first)} and picture_backbone("someone/encoder").revision == later


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_the_digest_is_that_of_what_sha256sum_prints(tmp_path):
    for_texts(tmp_path / "model")
    printed = subprocess.check_output(
        ["sha256sum", *sorted(p.name for p in tmp_path.glob("model/*"))], cwd=tmp_path / "model"
    )
    (tmp_path / "model" / "README.md").write_text("no part of the model")
    assert TextBackbone.named(tmp_path / "model").digest == hashlib.sha256(printed).hexdigest()


def test_a_saved_run_opens_and_answers_as_it_did():
    """The files in tests/format_3 must never be regenerated."""
    stated = json.loads((FIXTURE / "run" / "certificate.json").read_text())
    run = load(FIXTURE / "run", backbone=FIXTURE / "encoder")
    assert stated["format_version"] == 3 and run.to_json()["preprocessing"] == stated["preprocessing"]
    assert verify(FIXTURE / "run", PIXELS, LABELS).certificate.bound == pytest.approx(stated["bound"], abs=1e-10)
    assert run.predict(PIXELS[:4]).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "config", "limit"),
    [
        ("bert", {}, 20),
        ("roberta", SIZES | {"max_position_embeddings": 20, "pad_token_id": 0}, 19),
        ("t5", {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}, 512),
    ],
)
def test_a_texts_features_are_the_mean_of_its_own_tokens_in_any_batch(tmp_path, monkeypatch, kind, config, limit):
    monkeypatch.setattr(text_backbone, "_TEXTS_IN_A_STEP", 3)
    model, tokeniser = for_texts(tmp_path, kind, **config)
    backbone, encoder = TextBackbone.named(tmp_path), model.encoder if kind == "t5" else model
    alone = [tokeniser(text, truncation=True, max_length=limit, return_tensors="pt").input_ids for text in TEXTS]
    theirs = torch.cat([encoder(tokens).last_hidden_state.mean(1) for tokens in alone])
    assert backbone.max_tokens == limit and torch.allclose(backbone.embed(TEXTS), theirs, atol=1e-5)
    padded = Tokenizer.from_str(backbone.tokeniser_json()).encode_batch(TEXTS)
    tokens, mask = (torch.tensor([getattr(each, name) for each in padded]) for name in ("ids", "attention_mask"))
    assert torch.allclose(backbone.module()(tokens, mask), theirs, atol=1e-5)
    assert TextBackbone.from_json(json.loads(json.dumps(backbone.to_json()))) == backbone


def test_truncation_is_counted_and_a_cache_knows_of_it(tmp_path):
    for_texts(tmp_path)
    short, long = (TextBackbone.named(tmp_path, most) for most in (5, 7))
    assert (short.truncated(TEXTS), long.truncated(TEXTS)) == (3, 1) and short.embed([]).shape == (0, 8)
    with reusing_embeddings():
        cut, whole = short.embed(TEXTS), long.embed(TEXTS)
    assert torch.equal(cut[4], cut[0]) and torch.allclose(whole, long.embed(TEXTS), atol=1e-6)
    for most, message in ((2, "must be above 2"), (21, "reads at most 20")):
        with pytest.raises(ValueError, match=message):
            TextBackbone.named(tmp_path, most)


def test_a_tokeniser_with_no_padding_and_no_token_for_an_empty_text(tmp_path):
    transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1, "b": 2, "Ġ": 3}, merges=[]).save_pretrained(tmp_path)
    model = saved(tmp_path, "gpt2", vocab_size=4, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    backbone, theirs = TextBackbone.named(tmp_path), model(torch.tensor([[2, 1]])).last_hidden_state.mean(1)
    found = backbone.embed(["", "ba", "a b a"])
    assert not found[0].any() and torch.allclose(found[1], theirs, atol=1e-5)
    padded = backbone.module()(torch.tensor([[0, 0, 0], [2, 1, 0]]), torch.tensor([[0, 0, 0], [1, 1, 0]]))
    assert torch.allclose(padded, found[:2], atol=1e-5)


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_the_steps_of_sentence_transformers(tmp_path, pooling):
    model, tokeniser = for_texts(tmp_path)
    with_steps(tmp_path, "Pooling", "Dense", "Normalize")
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 9})
    write_json(tmp_path / "1_Pooling/config.json", pooling)
    write_json(tmp_path / "2_Dense/config.json", {"in_features": 8, "out_features": 3, "bias": False})
    save_file(
        {"linear.weight": (weight := torch.arange(24.0).view(3, 8).sin())}, tmp_path / "2_Dense/model.safetensors"
    )
    backbone = TextBackbone.named(tmp_path)
    theirs = (model(**tokeniser("a b", return_tensors="pt")).last_hidden_state[:, 0] @ weight.T).tanh()
    assert (backbone.pooling, backbone.width, backbone.max_tokens) == ("cls, a dense layer, unit length", 3, 9)
    assert torch.allclose(backbone.embed(["a b"]), theirs / theirs.norm(), atol=1e-5)

    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "max"})
    with pytest.raises(ValueError, match="has other weights or settings"):
        TextBackbone.from_json(backbone.to_json()).check()


def with_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})


def without_a_weight(folder):
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if "query.bias" not in name}, file)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_own_code, "needs code of its own, which is never run"),
        (without_a_weight, "lack 1 of its weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https"), "cannot use the backbone"),
        (lambda folder: (folder / "model.safetensors").unlink(), "lacks config.json or its weights"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokeniser"),
        (lambda folder: with_steps(folder, "Pooling", "LSTM"), "its steps are Transformer, Pooling, LSTM"),
        (lambda folder: with_steps(folder, "Pooling"), "must name a pooling"),
        (lambda folder: write_json(folder / "adapter_config.json", {}), "is an adapter"),
        (lambda folder: saved(folder, "bert", vocab_size=6, **SIZES), "has 11 tokens, and the model knows only 6"),
        (
            lambda folder: saved(folder, "fnet", vocab_size=11, **SIZES),
            "depends on the rest of the batch or on the pad",
        ),
        (for_pictures, "not a model for text"),
        (shutil.rmtree, "neither a folder nor a name"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(tmp_path, spoil, message):
    for_texts(folder := tmp_path / "model")
    spoil(folder)
    with pytest.raises(ValueError, match=message):
        TextBackbone.named(str(folder))
    assert not (folder / "ran").exists()


def test_models_that_cannot_serve_for_pictures(tmp_path):
    for_texts(tmp_path / "bert")
    for_pictures(tmp_path / "masked", "vit_mae")
    for name, message in (("bert", "not a model for pictures"), ("masked", "is random")):
        with pytest.raises(ValueError, match=message):
            fit(PIXELS, LABELS, backbone=tmp_path / name)


@pytest.mark.parametrize("work", [embedding_texts, embedding_pictures])
def test_both_sides_of_the_benchmark_compute_the_same(tmp_path, work):
    plain, ours = (work(tmp_path, 6, 10, torch.device("cpu"), each)() for each in (True, False))
    assert torch.allclose(plain, ours, atol=1e-5)
