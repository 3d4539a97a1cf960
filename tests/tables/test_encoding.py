import io
import json
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from wide_stoch_pac.tables.encoding import TableEncoder, canonical_cells
from wide_stoch_pac.tables.scaling import Scaler

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
NUMBERS = FLOATS | st.integers(-5, 5) | st.none()
ANYTHING = NUMBERS | st.booleans() | st.sampled_from(["a", "b", "01", "1", "", "True"])


def rows_of(*cells, least=2):
    return st.lists(st.tuples(*cells), min_size=least, max_size=8)


def through_json(fitted):
    return type(fitted).from_json(json.loads(json.dumps(fitted.to_json(), allow_nan=False)))


def encoded(values, later=None):
    encoder = TableEncoder.fit(pd.DataFrame({"a": values}))
    return encoder(pd.DataFrame({"a": values if later is None else later})).tolist()


@SEEDED
@given(rows_of(NUMBERS, NUMBERS, ANYTHING), rows_of(ANYTHING, NUMBERS, ANYTHING, least=1), st.booleans())
def test_the_certified_rows_do_not_change_the_encoder(prior, certified, categorical):
    whole = pd.DataFrame(prior + certified)
    if categorical:
        whole = whole.astype("category")
    alone = pd.DataFrame(prior, dtype=object)
    assert TableEncoder.fit(whole[: len(prior)]) == TableEncoder.fit(alone.astype("category") if categorical else alone)


def test_a_word_among_the_certified_rows_of_a_file_does_not_change_the_encoder(tmp_path):
    encoders = []
    for last in ("3,False", ",", "oops,maybe"):
        (tmp_path / "a.csv").write_text(f"a,b\n1,True\n2,False\n{last}\n")
        encoders.append(TableEncoder.fit(pd.read_csv(tmp_path / "a.csv")[:2]))
    assert encoders[0] == encoders[1] == encoders[2]


@SEEDED
@given(rows_of(NUMBERS, ANYTHING), rows_of(NUMBERS, ANYTHING))
def test_rows_are_encoded_alone_and_the_same_after_saving(prior, later):
    encoder = TableEncoder.fit(pd.DataFrame([(0.5, "a"), *prior]))
    features = encoder(pd.DataFrame(later))
    assert features.dtype == np.float32 and features.shape == (len(later), encoder.width)
    assert np.abs(features).max() <= 5
    assert np.array_equal(features, np.vstack([encoder(pd.DataFrame([row])) for row in later]))
    assert through_json(encoder) == encoder
    assert np.array_equal(through_json(encoder)(pd.DataFrame(later)), features)


@SEEDED
@given(arrays(np.float64, array_shapes(min_dims=2, max_dims=2, max_side=20), elements=FLOATS))
def test_a_frame_of_numbers_matches_its_array(x):
    scaler = Scaler.fit(x, per_column=True)
    assert through_json(scaler) == scaler
    assert np.array_equal(TableEncoder.fit(pd.DataFrame(x))(pd.DataFrame(x)), scaler(x))


@pytest.mark.parametrize("per_column", [True, False])
def test_a_large_array_is_scaled_in_blocks(per_column):
    x = np.random.default_rng(0).random((20_000, 500), np.float32) * np.arange(1, 501, dtype=np.float32)
    tracemalloc.start()
    scaler = Scaler.fit(x, per_column)
    features = scaler(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes  # the result takes half of that, and a copy in double precision all of it
    variance = x.var(0, dtype=np.float64)
    expected = (x - x.mean(0, dtype=np.float64)) / np.sqrt(variance if per_column else variance.mean())
    assert np.abs(features - expected).max() < 1e-6
    assert through_json(scaler) == scaler
    if per_column:
        assert np.array_equal(TableEncoder.fit(pd.DataFrame(x[:, :3]))(pd.DataFrame(x[:, :3])), features[:, :3])


def test_a_scaler_refuses_what_it_cannot_scale():
    x = np.array([[0.0, 1.0], [2.0, 3.0]])
    with pytest.raises(ValueError, match="column 1 holds NaN"):
        Scaler.fit(x * [1, np.nan], True)
    with pytest.raises(ValueError, match="2-D array"):
        Scaler.fit(x[:0], True)
    with pytest.raises(ValueError, match=r"shape \(rows, 2\)"):
        Scaler.fit(x, True)(x[:, :1])
    with pytest.raises(ValueError, match="row 0, column 1: inf"):
        Scaler.fit(x, True)(x * [1, np.inf])
    with pytest.raises(ValueError, match="too large"):
        Scaler.fit(x, False)(x * 1e100)


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", "object", "string"])
def test_dtypes_do_not_matter(dtype):
    assert encoded(pd.Series([1, 0, None], dtype="Int64").astype(dtype)) == encoded([1.0, 0.0, np.nan])


def test_odd_columns():
    assert encoded([0.1] * 3, [0.1, None, 1e9]) == [[0], [0], [5]]
    assert encoded([None, None], [None, 3, "word"]) == [[1], [0], [0]]
    assert encoded([1.7e308, -1.7e308]) == encoded([Decimal(3), Decimal(1)]) == [[1], [-1]]


def test_categories():
    assert encoded(["\xe9", "z"], ["e\u0301"]) == [[0, 1]]
    assert encoded(["a", 1, 1.0, "1", None], [" a", True, "01", np.nan]) == [[0, 1, 0], [1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert len(encoded([f"id{n}" for n in range(500)])[0]) == 1
    many = encoded([f"c{n}" for n in range(100) for _ in range(n + 1)], ["c99", "c36", "c35"])
    assert np.array_equal(many, np.vstack([np.eye(64)[[0, 63]], np.zeros(64)]))


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({0: [1, 2], ("b", 1): ["p", "q"], "c": [5, 3]})
    encoder = TableEncoder.fit(frame)
    assert (encoder.columns, encoder.text_columns) == (("0", "('b', 1)", "c"), ("('b', 1)",))
    assert np.array_equal(encoder(frame.iloc[:, ::-1].assign(extra=pd.Timestamp(0))), encoder(frame))
    assert encoder(frame[:0]).shape == (0, 4)
    with pytest.raises(ValueError, match=r"lacks columns.*'c'"):
        encoder(frame.drop(columns="c"))
    with pytest.raises(ValueError, match="more than one column is named '0'"):
        encoder(frame.assign(**{"0": 1}))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("tall", "'tall' is text"),
        (np.inf, "infinite"),
        (pd.Timestamp(0), "Timestamp"),
        (pd.Timedelta(1), "Timedelta"),
        ([1, 2], "list"),
        (1j, "complex"),
        (10**400, "int"),
    ],
)
def test_a_value_that_does_not_fit_is_named(value, cause):
    encoder = TableEncoder.fit(pd.DataFrame({"a": [1, 2]}))
    with pytest.raises(ValueError, match=f"line 9, column 'a': .*{cause}"):
        encoder(pd.DataFrame({"a": [None, value]}, pd.Index([4, 9], name="line"), dtype=object))


def test_a_column_of_dates_is_refused():
    with pytest.raises(ValueError, match="row 0, column 'a': cannot encode this Timestamp"):
        encoded(pd.date_range("2020-01-01", periods=2))


def test_an_unfitted_encoder_learns_nothing():
    frame = pd.DataFrame({"a": [1.5, 900.0], "b": [True, False]})
    encoder = TableEncoder.unfitted(frame)
    assert encoder(frame).tolist() == [[1.5, 1], [900, 0]]
    assert through_json(encoder) == encoder == TableEncoder.unfitted(frame * 3)
    for value in ("word", None, 1e300):
        for use in (encoder, TableEncoder.unfitted):
            with pytest.raises(ValueError, match=r"row 1, column 'a'.*prior=\"learnt\""):
                use(frame.assign(a=[1, value]))


def damaged(saved):
    """Every copy of some JSON with one part removed or replaced by something that cannot stand there."""
    yield from ({"x": 1}, [[]], float("nan"), 10**400)
    if isinstance(saved, dict):
        for key, part in saved.items():
            yield {other: value for other, value in saved.items() if other != key}
            yield from ({**saved, key: bad} for bad in damaged(part))
    elif isinstance(saved, list):
        yield from ([], saved * 2)
        for place, part in enumerate(saved):
            yield from ([*saved[:place], bad, *saved[place + 1 :]] for bad in damaged(part))


def test_damaged_json_is_refused():
    saved = TableEncoder.fit(pd.DataFrame({"a": [1, None, 3], "b": ["p", None, "q"]})).to_json()
    for bad in damaged(saved):
        with pytest.raises(ValueError, match="damaged"):
            TableEncoder.from_json(bad)
    with pytest.raises(ValueError, match="damaged"):
        Scaler.from_json({"mean": [0], "scale": [0], "clip": None})


def test_the_category_dtype_declares_codes():
    assert encoded(pd.Series([30, 10, 30, 20], dtype="category")) == encoded(["c", "a", "c", "b"])


@pytest.mark.parametrize(
    "values",
    [
        pd.cut([-1, 1, 5, 1], [-99, 0, 2, 99]),
        pd.qcut([0.1, 0.5, 0.9, 0.6], 3),
        pd.to_datetime(["2020-01-01", "2020-01-02", "2021-01-01", "2020-01-02"]),
        pd.to_datetime(["2020-01-01 09:30", "2020-01-01 10:30", "2020-01-01 11:30", "2020-01-01 10:30"], utc=True),
        pd.PeriodIndex(["2020-01", "2020-02", "2020-03", "2020-02"], freq="M"),
        pd.PeriodIndex(["2020", "2021", "2022", "2021"], freq="Y"),
        pd.to_timedelta([1, 2, 3, 2], unit="D"),
    ],
)
def test_ordinary_values_can_be_categories(values):
    frame = pd.DataFrame({"a": pd.Categorical(values)})
    encoder = TableEncoder.fit(frame)
    features = encoder(frame)
    assert np.array_equal(features @ features.T, frame.a.cat.codes.to_numpy()[:, None] == frame.a.cat.codes.to_numpy())
    from_file = pd.read_csv(io.StringIO(frame.astype(frame.a.cat.categories.dtype).to_csv(index=False)))
    assert np.array_equal(through_json(encoder)(from_file), features)
    np.testing.assert_equal(canonical_cells(from_file), canonical_cells(frame))
    assert np.array_equal(encoder(frame.astype(object)), features)
    assert np.array_equal(encoder(frame.reindex(range(5)))[:4], features)  # a gap changes no other row


def test_canonical_cells_can_keep_precision_and_order():
    frame = pd.DataFrame({"b": [1e9 + 1, None], "a": ["x", "3"]})
    np.testing.assert_equal(canonical_cells(frame), ([[np.nan, 1e9], [3, np.nan]], ["0:x\n", ""]))
    kept = canonical_cells(frame, dtype=np.float64, by_name=False)
    np.testing.assert_equal(kept, ([[1e9 + 1, np.nan], [np.nan, 3]], ["1:x\n", ""]))


@SEEDED
@given(arrays(np.float64, array_shapes(min_dims=2, max_dims=2, max_side=20), elements=FLOATS))
def test_ramps_follow_the_plain_features_and_survive_saving(x):
    plain, ramped = Scaler.fit(x, per_column=True), Scaler.fit(x, per_column=True, ramps=True)
    features = ramped(x)
    assert np.array_equal(features[:, : x.shape[1]], plain(x))
    assert ((features[:, x.shape[1] :] >= 0) & (features[:, x.shape[1] :] <= 0.5)).all()
    assert np.array_equal(features, np.vstack([ramped(row[None]) for row in x]))
    assert through_json(ramped) == ramped
    assert plain.fits_format_1 and ramped.fits_format_1 == (ramped == plain)


def test_a_table_with_ramps():
    frame = pd.DataFrame({"dose": [0, 10, 30, None], "flag": [0, 1, 1, 0], "site": list("abab")})
    plain, ramped = TableEncoder.fit(frame), TableEncoder.fit(frame, ramps=True)
    later = frame.assign(dose=[-5, 5, 1e300, None])
    assert ramped(later)[:, 1:3].tolist() == [[0, 0], [0.25, 0], [0.5, 0.5], [0.5, 0]]
    assert np.array_equal(np.delete(ramped(later), [1, 2], axis=1), plain(later))
    assert through_json(ramped) == ramped
    assert plain.fits_format_1 and not ramped.fits_format_1
    assert TableEncoder.fit(frame[["flag", "site"]], ramps=True).fits_format_1


@pytest.mark.parametrize(("columns", "each"), [(64, 16), (200, 5), (513, 0)])
def test_a_wide_table_gets_fewer_ramps(columns, each):
    x = np.random.default_rng(0).normal(size=(40, columns))
    assert Scaler.fit(x, per_column=True, ramps=True).width == columns * (1 + each)
    assert TableEncoder.fit(pd.DataFrame(x), ramps=True).width == columns * (1 + each)


@pytest.mark.parametrize(
    "ramp", [[1, 0, 1, 0.5], [-1, 0, 1, 0.5], [0, 1, 1, 0.5], [0, -1e308, 1e308, 0.5], [0, 0, 1, 1e300], [0, 0, 1], "x"]
)
def test_a_damaged_ramp_is_refused(ramp):
    saved = Scaler.fit(np.arange(3.0)[:, None], per_column=True, ramps=True).to_json()
    with pytest.raises(ValueError, match="damaged"):
        Scaler.from_json(saved | {"ramps": [ramp]})
