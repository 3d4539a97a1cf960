"""A sweep's workers share a backbone's cache."""

from joblib import parallel_config
from made_up_texts import save_encoder, sentences

from wide_stoch_pac import sweep
from wide_stoch_pac.features import cache


def test_workers_embed_each_text_once(tmp_path, monkeypatch):
    computed, fetch = [], cache._Store.fetch

    def counting(store, hashes, compute):
        return fetch(store, hashes, lambda rows: computed.extend(rows) or compute(rows))

    monkeypatch.setattr(cache._Store, "fetch", counting)
    (x, y), events = sentences(60), []
    options = {"backbone": save_encoder(tmp_path / "encoder"), "cache": tmp_path / "cache", "method": "compression"}
    with parallel_config(backend="threading"):
        table = sweep(x, y, grid={"ridge": [0.1, 0.2, 0.3]}, n_jobs=3, tracker=events.append, **options)
    assert table.failure.isna().all() and len(set(x)) <= len(computed) < len(x) + 10  # a few check the cache
    assert {event.candidate["ridge"] for event in events} == {0.1, 0.2, 0.3}
