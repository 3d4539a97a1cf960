"""`sweep` and `reproduce` on a real Dask cluster, of two worker processes on the loopback interface."""

import os
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from joblib import parallel_config
from threadpoolctl import threadpool_info
from torch import nn

from wide_stoch_pac import fit, load, sweep
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.experiments.tables import reproduce, stored
from wide_stoch_pac.fitting.sweep_backends import find_workers
from wide_stoch_pac.fitting.sweep_workers import Job, run_each

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")

X, Y = toy_clusters(300)
GRID = [{"draws": [600], "seed": range(3)}, {"predictor": ["fixed"], "seed": range(3)}]
OPTIONS = {"grid": GRID, "prior": "normal", "width": 8, "epochs": 2}


class Rows(list):
    """Examples that count how often this process sends them."""

    sent = 0

    def __reduce_ex__(self, protocol):
        Rows.sent += 1
        return list, (list(self),)


@dataclass
class Witness:
    """Notes each run's process and threads. With `kills`, the first worker to begin a second run dies in it."""

    folder: Path
    kills: bool = False

    def __call__(self, epoch):
        if epoch.epoch == 1:
            threads = max(torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info()))
            with (self.folder / "runs").open("a") as file:
                file.write(f"{os.getpid()}:{threads}\n")
            if self.kills and self.runs()[f"{os.getpid()}:{threads}"] == 2:
                try:
                    (self.folder / "killed").touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

    def runs(self):
        return Counter((self.folder / "runs").read_text().split())


@pytest.fixture
def client(tmp_path):
    """Its workers would each take four threads, and it gives a task up at the first death."""
    many = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "4")
    settings = {"distributed.scheduler.allowed-failures": 0, "distributed.worker.profile.enabled": False}
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "silence_logs": 60}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, env=many, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_cluster_gives_the_same_runs_and_survives_a_killed_worker(client, tmp_path, monkeypatch):
    """One test, since the cluster is dear to start."""
    monkeypatch.chdir(tmp_path)  # which the workers do not follow, so they cannot see a relative path
    alone = sweep(X.tolist(), Y, out="alone", **OPTIONS)
    with parallel_config(backend="dask"):
        table = sweep(Rows(X.tolist()), Y, out="cluster", callback=(witness := Witness(tmp_path)), **OPTIONS)
    assert [load(run).to_json() for run in table.run] == [load(run).to_json() for run in alone.run]
    assert Rows.sent == 1
    assert set(witness.runs()) == {f"{pid}:1" for pid in client.run(os.getpid).values()}

    trained = fit(X, Y, model=nn.Linear(X.shape[1], 3), predictor="fixed", prior="normal", epochs=2, networks=1)
    (copy := nn.Linear(X.shape[1], 3)).load_state_dict(trained.module()[0].module.state_dict())
    with parallel_config(backend="dask"), pytest.warns(match="1 runs failed"):
        leaked = sweep(X, Y, grid={"epochs": [1]}, model=copy, pretrained=True, draws=300)
    with pytest.raises(ValueError) as refusal:  # for a reason that only the caller's process knew
        fit(X, Y, epochs=1, model=copy, pretrained=True, draws=300)
    assert leaked.failure[0] == f"ValueError: {refusal.value}"

    trial = {"only": ["invkl"], "examples": 100, "width": 4, "epochs": 1, "draws": 100}
    with parallel_config(backend="dask"):
        reproduce("table1", "tables", **trial)
    assert stored("table1", "tables", **trial)[0]["hardware"]["threads"] == 1

    with parallel_config(backend="dask"):
        workers, job = find_workers(None), Job(pow, 2, [3, 4])
    for index, expected in enumerate([8, 16]):  # with every copy of the data lost in between
        assert [each.value for each in run_each(workers, job, [index])] == [expected]
        client.cancel(workers.scattered[job])

    (tmp_path / "runs").unlink()
    with parallel_config(backend="dask"):
        table = sweep(X.tolist(), Y, out="again", callback=Witness(tmp_path, kills=True), **OPTIONS)
    assert (tmp_path / "killed").exists() and witness.runs().total() == 7
    assert table.bound_if_picked.tolist() == alone.bound_if_picked.tolist() and all(map(os.path.isdir, table.run))
