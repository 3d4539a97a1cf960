"""A sweep's workers hold the caller's data, and know what the caller knows against it."""

import os
import tempfile
import threading
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from wide_stoch_pac import sweep
from wide_stoch_pac.base import mapped
from wide_stoch_pac.certification.splitting import POSITIONAL_SPLITS
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.fitting.sweep_digests import content_digest
from wide_stoch_pac.fitting.sweep_transport import packed
from wide_stoch_pac.fitting.sweep_workers import Workers

X, Y = toy_clusters(202)
SMALL = {"grid": {"seed": [0, 1]}, "width": 4, "epochs": 1, "draws": 500}
FACTOR = 1


def scaled(t):
    return FACTOR * t.relu()


def mapped_copy(file, values, mode="r"):
    np.save(file, values)
    return np.load(file, mmap_mode=mode)


@pytest.mark.parametrize(("local", "large"), [(True, True), (True, False), (False, True)])
def test_any_view_of_any_mapping_arrives_with_its_values(tmp_path, monkeypatch, local, large):
    for name in ("BLOCK", "LARGE") if large else ():
        monkeypatch.setattr(mapped, name, 256)
    plain, edited = mapped_copy(tmp_path / "x.npy", X), mapped_copy(tmp_path / "c.npy", X, "c")
    edited[:, 0] = 0
    swapped = mapped_copy(tmp_path / "b.npy", X.astype(">f4"))
    with tempfile.TemporaryFile() as file:
        (nameless := np.memmap(file, X.dtype, "w+", shape=X.shape))[:] = X
    np.save(tmp_path / "other.npy", -X)
    os.replace(tmp_path / "other.npy", tmp_path / "x.npy")
    views = [plain, plain.T, plain[::-1], plain[9::2, :3], edited, nameless, swapped[::2]]
    views += [plain.reshape(101, 2, -1).transpose(1, 2, 0), pd.DataFrame(plain, copy=False)]
    with packed(views, local) as parcel:
        for given, received in zip(views, parcel.open(), strict=True):
            assert np.array_equal(given, received) and content_digest(given) == content_digest(received)
            assert mapped.is_streamed(np.asarray(received)) == (local and large)
    assert not local or not parcel.content.parent.exists()


def test_other_containers_keep_their_digests_on_the_way(plants):
    plants["when"] = pd.date_range("2020-01-01", periods=len(plants), tz="UTC")
    plants["count"] = pd.array([None, *range(len(plants) - 1)], "Int64")
    plants["band"] = pd.cut(np.arange(len(plants)), 3)
    values = [plants, plants.astype({"soil": "category"}), Image.new("P", (3, 2)), torch.arange(6).view(2, 3).T]
    with packed(values, local=False) as parcel:
        assert [content_digest(each) or "none" for each in values] == list(map(content_digest, parcel.open()))
    with pytest.raises(ValueError, match="cannot be sent"), packed(threading.Lock(), local=True):
        pass


def test_two_processes_certify_the_rows_and_the_split_of_the_caller(tmp_path, monkeypatch):
    """One test, since the processes are dear to start."""
    monkeypatch.setattr(mapped, "BLOCK", 256)
    x = mapped_copy(tmp_path / "x.npy", X.T.copy(), "c")
    x[0] = 0
    groups = mapped_copy(tmp_path / "groups.npy", np.arange(202) // 2)[::-1]
    POSITIONAL_SPLITS.add(split := (202, 1))
    try:
        options = SMALL | {"grid": [{"groups": [groups]}, {"seed": [1]}], "prior": "learnt", "prior_epochs": 1}
        with pytest.warns(UserWarning):
            one, two = (sweep(x.T, Y, n_jobs=jobs, **options) for jobs in (1, 2))
    finally:
        POSITIONAL_SPLITS.discard(split)
    assert two.failure.isna().all() and two[["bound", "kl"]].equals(one[["bound", "kl"]])
    assert "positions alone" in two.doubts[1]

    def run(jobs):
        return sweep(X, Y, n_jobs=jobs, out=tmp_path / "sweep", **SMALL | {"grid": grid}).seconds

    grid = {"activation": [scaled, lambda t: t.relu()]}
    monkeypatch.setitem(globals(), "FACTOR", 2)  # which the workers' own import of this module lacks
    with pytest.warns(match="A worker's activation differs"):
        first = run(2)
    assert (run(1) == first).tolist() == [False, True]


@pytest.mark.parametrize("spoilt", ["x", "groups"])
def test_a_worker_that_is_sent_other_rows_certifies_nothing(monkeypatch, spoilt):
    def sending(self, job):
        if spoilt == "x":
            return nullcontext(replace(job, shared=replace(job.shared, x=X[::-1])))
        for point, _ in job.items:
            point.options["groups"] = np.arange(202)
        return nullcontext(job)

    monkeypatch.setattr(Workers, "sending", sending)
    with pytest.warns(match="2 of the 2 runs failed.*not what the sweep began with"):
        sweep(X, Y, groups=np.arange(202) // 2, **SMALL)


def test_runs_on_an_edited_file_are_not_kept(tmp_path):
    x, writer = mapped_copy(tmp_path / "x.npy", X), np.load(tmp_path / "x.npy", mmap_mode="r+")

    def edit(event):
        if event.stage == "certificate":
            writer[:, 0] = Y

    with pytest.warns(match="runs failed"):
        table = sweep(x, Y, out=tmp_path / "sweep", tracker=edit, **SMALL)
    assert "not what the sweep began with" in table.failure[1]
    assert sweep(X, Y, out=tmp_path / "sweep", **SMALL).kl.equals(sweep(X, Y, **SMALL).kl)


def test_a_dataset_with_random_items_is_not_taken_for_changed_data():
    class Noisy(Dataset):
        noise = np.random.default_rng(0)

        def __len__(self):
            return 60

        def __getitem__(self, row):
            return X[row] + self.noise.normal(size=X.shape[1]), Y[row]

    assert sweep(Noisy(), **SMALL).failure.isna().all()
