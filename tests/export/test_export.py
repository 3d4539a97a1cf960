"""An exported file answers as the library does, needs no torch, and is written only if that has been checked."""

import json
import pickle
import subprocess
import sys
import unicodedata
import warnings

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from onnx.shape_inference import infer_shapes
from torch import nn
from torch.utils.data import ConcatDataset, TensorDataset

from wide_stoch_pac import fit, load
from wide_stoch_pac.base.names import BUILT_IN
from wide_stoch_pac.export import classifier as onnx_classifier
from wide_stoch_pac.export import columns as onnx_columns
from wide_stoch_pac.export.graph import Graph
from wide_stoch_pac.export.inputs import TableInputs
from wide_stoch_pac.network.activations import by_quadrature
from wide_stoch_pac.tables.encoding import TableEncoder

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are duplicates")
SMALL = {"predictor": "fixed", "width": 16, "epochs": 2, "networks": 2, "features": "none", "device": "cpu"}


def session(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(source, options)


def exported(run, tmp_path, **options):
    run.export(tmp_path / "model.onnx", **options)
    return session(tmp_path / "model.onnx")


def assert_same_labels(run, tmp_path, x):
    model, expected = exported(run, tmp_path), run.predict(x).tolist()
    for batch in (0, 1, 7, len(x)):
        (labels,) = model.run(["label"], {"x": x[:batch]})
        assert labels.tolist() == expected[:batch]
    assert len(set(labels)) > 1
    return labels


def points(rows=150, dtype=np.float32):
    y = np.arange(rows) % 3
    return (np.random.RandomState(0).normal(size=(rows, 5)) + 3 * np.eye(5)[y]).astype(dtype), y


def pictures(*shape, rows=60):
    """Bytes, with a bright bar that lies or stands."""
    x, y = np.random.RandomState(0).randint(60, size=(rows, *shape)), np.arange(rows) % 2
    x[y == 0, 4:7] += 190
    x[y == 1, :, 4:7] += 190
    return x.astype(np.uint8), y


@pytest.fixture(scope="module")
def table():
    rng = np.random.RandomState(0)
    kind = rng.choice(["fern", "猫", "=1+1"], 300)
    height = np.select([kind == "fern", kind == "猫"], [40, 5], 20) + rng.normal(0, 4, 300)
    height[rng.rand(300) < 0.05] = np.nan
    soil = np.where(kind == "猫", "tourbé", rng.choice(["loam", "clay", ""], 300))
    columns = {"height (cm)": height, "soil": soil, "label": 1.7e9 + rng.rand(300), "_1": rng.rand(300)}
    return pd.DataFrame(columns), kind


@pytest.fixture(scope="module")
def table_run(table):
    return fit(*table, predictor="fixed", prior="learnt", per_class=True, device="cpu")


@pytest.fixture(scope="module")
def array_run():
    return fit(*points(), **SMALL)


WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, wide_stoch_pac=None, pandas=None, onnx=None)
import numpy as np, onnxruntime
session, table = onnxruntime.InferenceSession(sys.argv[1]), json.load(sys.stdin)
feed = {i.name: np.array(table[i.name], float if "double" in i.type else object) for i in session.get_inputs()}
print(json.dumps([[part.tolist() for part in session.run(None, feed)], session.get_modelmeta().custom_metadata_map]))
"""


def test_a_saved_table_run_answers_without_torch_and_carries_its_certificate(table, table_run, tmp_path):
    frame, file = table[0], tmp_path / "model.onnx"
    table_run.save(tmp_path / "run")
    result = load(tmp_path / "run").export(file, x=frame)
    assert result.inputs == tuple(frame.columns) and result.outputs == ("label_", "probabilities", "scores")
    assert result.rows_checked > result.real_rows == len(frame) and 0 < result.margin_used < 1
    onnx.checker.check_model(file, full_check=True)
    command, cells = [sys.executable, "-c", WITHOUT_TORCH, file], json.dumps(frame.to_dict("list"))
    (labels, probabilities, _), metadata = json.loads(subprocess.check_output(command, input=cells.encode()))
    assert labels == list(table_run.predict(frame)) and len(set(labels)) == 3
    np.testing.assert_allclose(probabilities, table_run.predict_proba(frame), atol=1e-4)
    saved, carried = json.loads((tmp_path / "run/certificate.json").read_bytes()), json.loads(metadata["certificate"])
    assert carried == {name: saved[name] for name in carried} and {"bound", "class_bounds"} <= set(carried)
    assert metadata["guarantee"] == table_run.certificate.sentence()


def encoding(encoder):
    inputs = TableInputs(tuple(onnx_columns.columns_of(encoder)))
    graph = Graph(inputs.signature)
    graph.output("features", inputs.numbers(graph), np.float32, encoder.width)
    return graph.model(), inputs


def encoded(encoder, frame):
    model, inputs = encoding(encoder)
    return session(model.SerializeToString()).run(None, inputs.feed(frame))[0]


WORDS = ["red", "Red", "a.c", "(x|y)*", "[", "\\d", "two words", "a\nb", "é", "한", "猫", "😀", "nan", "007", "1e999"]
NUMBERS = ["0", "1", "10", "-2.5", "1e-07", "1e+22", "0.1", "9007199254740992", "1e+300"]


@pytest.mark.filterwarnings("ignore:The exported file cannot tell a gap")
def test_text_is_read_as_the_encoder_reads_it():
    encoder = TableEncoder.fit(pd.DataFrame({"c": [*WORDS, *NUMBERS, None]}))
    spaces = ["", " ", "\t\r\n", "\x1f", "\x85", "\xa0", "\u2003", "\u3000", "\u200b"]
    cells = [f"{space}{cell}{space}" for space in spaces for cell in ["", *WORDS, *NUMBERS, "tRUE", "FALSE"]]
    cells += [change(word) for word in WORDS for change in (str.upper, lambda w: unicodedata.normalize("NFD", w))]
    cells += ["abc", "x", "7", "falſe", "-.25E+01 ", "1.", "1.E1", "0." + "0" * 99 + "1e99"]
    cells += [
        f"{space}{float(n):{form}}{space}" for space in spaces[:3] for n in NUMBERS[:-1] for form in (".9f", ".18E")
    ]
    cells += ["9" * 400, "inf", "0x1", "1_0", "１", "9007199254740993", "0.10000000000000001"]
    rng = np.random.RandomState(0)
    cells += ["".join(rng.choice([*"0011.e+- 25"], rng.randint(1, 5))) for _ in range(5000)]
    frame = pd.DataFrame({"c": cells})
    expected = encoder(frame)
    assert expected.any(0).all() and not expected.any(1).all()
    assert [cells[row] for row in np.flatnonzero((encoded(encoder, frame) != expected).any(1))] == []


def test_no_decimal_point_reaches_a_cast_which_would_read_it_by_the_locale():
    model, _ = encoding(TableEncoder.fit(pd.DataFrame({"c": ["1", "1.5", "other"]})))
    kinds = {value.name: value.type.tensor_type.elem_type for value in infer_shapes(model).graph.value_info}
    casts = [node.input[0] for node in model.graph.node if node.op_type == "Cast"]
    texts = [name for name in casts if kinds[name] == onnx.TensorProto.STRING]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in texts)
    cells = np.array(["1.50", "1.", ".15e1", "0.15E1", "1.0\t"], object)
    features, *cast = session(model.SerializeToString()).run(None, {"c": cells})
    assert features.argmax(1).tolist() == [1, 0, 1, 1, 0] and features.any(1).all()
    assert cast and "." not in "".join(np.concatenate(cast).ravel())


def test_a_gap_is_a_gap_however_it_is_written(cli):
    y = np.arange(60) % 2
    frame = pd.DataFrame({"coat": np.where(y, None, "zinc"), "salt": np.where(y, "Na", "K"), "y": y})
    frame.to_csv("a.csv", index=False)
    assert cli("train", "a.csv", "--predictor", "fixed", "--out", "run", "--export", "a.onnx")[0] == 0
    cells = np.array(["", None, np.nan, pd.NA, pd.NaT, "NA", " n/a ", "?", "zinc", "Na", "tin"], object)
    feed, run = {"coat": cells, "salt": cells}, load("run")
    with warnings.catch_warnings(action="ignore"):  # of drift
        expected = run.module()(run.features(pd.DataFrame(feed))).detach()
    np.testing.assert_allclose(session("a.onnx").run(["scores"], feed)[0], expected, rtol=1e-4, atol=1e-4)
    assert len(expected.round(decimals=3).unique(dim=0)) == 4


def test_a_category_that_is_spelt_like_a_gap_stays_a_category_with_a_warning():
    encoder = TableEncoder.fit(pd.DataFrame({"pain": ["none", "mild", None]}), remember=True)
    frame = pd.DataFrame({"pain": ["None", "none", np.nan, ""]})
    with pytest.warns(UserWarning, match="passed as None.*'pain'"):
        assert (encoded(encoder, frame) == encoder(frame)).all()


def test_columns_of_every_dtype_are_encoded_to_the_last_bit():
    rng = np.random.RandomState(0)
    frame = pd.DataFrame(
        {
            "": rng.normal(size=200) ** 3,
            0: pd.array(np.where(rng.rand(200) < 0.1, None, rng.randint(50, size=200)), "Int64"),
            "flag": rng.rand(200) < 0.5,
            "bin": pd.cut(rng.rand(200), 3),
            "code": pd.Categorical(rng.choice([1, 2, 30], 200)),
            "mixed": [[1.5, "a", None, True][i % 4] for i in range(200)],
            "day": pd.Categorical(pd.to_datetime(rng.randint(3, size=200), unit="D")),
        }
    )
    encoder = TableEncoder.fit(frame[:100], ramps=True)
    assert not encoder.fits_format_1 and (encoded(encoder, frame) == encoder(frame)).all()


def wide_frame(columns, rows=120):
    """Numbers, words and codes in turn, some with gaps. A column shares half its words with the next of its kind."""
    rng, cells = np.random.RandomState(0), {}
    for place in range(columns):
        words = [f"wörd {place + 3 * step}" for step in range(2 + place % 23)]
        values = [rng.normal(size=rows), rng.choice(words, rows), rng.choice(["x", "1.5", str(place)], rows)]
        cells[f"c{place}"] = pd.Series(values[place % 3]).mask((rng.rand(rows) < 0.1) & (place % 2 == 0))
    return pd.DataFrame(cells)


def test_columns_that_share_their_nodes_keep_their_own_rules_and_refusals():
    frame = wide_frame(150)
    encoder = TableEncoder.fit(frame[:60], ramps=True, remember=True)
    model, inputs = encoding(encoder)
    assert len(model.graph.node) < 2 * 150 < encoder.width / 3
    frame = frame.assign(c1=frame.c4, c4=frame.c1.str.upper(), c2="1.50", c5="+5e0", c8="5")
    feed, opened = inputs.feed(frame), session(model.SerializeToString())
    for rows in (120, 1, 0):
        (features,) = opened.run(None, {name: cells[:rows] for name, cells in feed.items()})
        assert np.array_equal(features, encoder(frame)[:rows])
    with pytest.raises(Exception, match="column 'c99' holds an infinite"):
        opened.run(None, feed | {"c99": np.append(feed["c99"][1:], -np.inf)})
    with pytest.raises(Exception, match="mismatch"):  # as many cells in all, but not in each column
        opened.run(None, feed | {"c0": np.zeros(119), "c3": np.zeros(121)})


def test_categories_too_long_for_one_expression_are_all_recognised():
    frame = pd.DataFrame({"c": pd.Categorical([f"{place} {'ébène ' * 600}." for place in range(40)])})
    encoder = TableEncoder.fit(frame)
    assert np.array_equal(encoded(encoder, frame), encoder(frame)) and encoder.width == 40


def test_text_beyond_the_stated_limits_stops_the_export(tmp_path):
    frame, y = pd.DataFrame({"unit": ["Å", "m"] * 50}), [0, 1] * 50
    run = fit(frame, y, predictor="fixed", prior="learnt", device="cpu")
    with pytest.raises(ValueError, match="row 1 of your examples"):
        run.export(tmp_path / "model.onnx", x=pd.DataFrame({"unit": ["m", "\u212b"]}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("activation", BUILT_IN["activation"])
def test_every_activation(tmp_path, activation):
    x, y = points()
    assert_same_labels(fit(x, y, **SMALL | {"activation": activation, "bias": True, "prior_epochs": 10}), tmp_path, x)


@pytest.mark.parametrize(
    "options",
    [
        {"width": (8, 6), "prior_epochs": 20},
        {"prior": "learnt", "prior_epochs": 2},
        {"posterior": "shaped", "hidden": "none"},
        {"posterior": "shaped", "hidden": "frozen", "direct": 0.5},
        {"activation": by_quadrature(nn.functional.softplus), "prior_epochs": 10},
    ],
)
def test_every_kind_of_network(tmp_path, options):
    x, y = points()
    assert_same_labels(fit(x, y, **SMALL | options), tmp_path, x)


@pytest.mark.parametrize("classes", [(False, True), (-5, 2**40), (1.0, 3.0), ("1", "<b>猫</b>")])
def test_labels_keep_their_type(tmp_path, classes):
    x, y = points()
    labels = assert_same_labels(fit(x, [classes[i % 2] for i in y], **SMALL, prior_epochs=10), tmp_path, x)
    assert {type(label) for label in labels.tolist()} == {type(classes[0])}


@pytest.mark.parametrize(
    "make",
    [
        lambda: pictures(12, 12),
        lambda: pictures(12, 10, 3),
        lambda: (pictures(12, 12)[0] / 255, pictures(12, 12)[1]),
        lambda: (pictures(12, 12)[0] > 99, pictures(12, 12)[1]),
        lambda: (1.7e9 + points(dtype=np.float64)[0], points()[1]),
        lambda: (1.7e9 + points(dtype=np.float64)[0][:, None], points()[1]),
        lambda: (1_700_000_000 + points(dtype=np.int64)[0], points()[1]),
    ],
    ids=[
        "bytes",
        "channels last",
        "float64 pictures",
        "bits",
        "timestamps",
        "timestamps in a grid",
        "whole timestamps",
    ],
)
def test_an_array_goes_in_as_it_was_trained_on(tmp_path, make):
    x, y = make()
    run = fit(x, y, **SMALL, prior="learnt", prior_epochs=3)
    assert_same_labels(run, tmp_path, x)
    assert run.export(tmp_path / "model.onnx", x=x).rows_checked > len(x)


def test_a_feature_map_is_inside_with_the_runs_seed(tmp_path):
    """Tracing is slow, so the other maps are tried in the full run of the notebook that builds the graph."""
    x, y = pictures(16, 16)
    assert_same_labels(
        fit(x, y, **SMALL | {"features": "random-convolutions", "seed": 1}, prior="learnt", prior_epochs=10),
        tmp_path,
        x,
    )
    assert b"wide_stoch_pac/features" not in (tmp_path / "model.onnx").read_bytes()  # no stack trace names a local file


def test_a_custom_module_is_exported_in_eval_mode_and_left_as_it_was(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout())
    x, y = points()
    assert_same_labels(fit(x, y, **SMALL | {"features": module}), tmp_path, x)
    assert module.training and module[1].num_batches_tracked == 0


class Tokens(nn.Module):
    """Token 0 is padding, so a row of zeros has no mean."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        real = (tokens != 0)[..., None]
        return self.head((self.words(tokens) * real).sum(1) / real.sum(1))


def test_a_module_is_checked_on_real_rows_that_no_copy_of_the_run_holds(tmp_path):
    rng, y = np.random.RandomState(0), np.arange(80) % 2
    x = (rng.randint(1, 10, (80, 4)) + 10 * y[:, None]) * (np.arange(4) <= rng.randint(4, size=(80, 1)))
    run = fit(x, y, model=Tokens(), predictor="fixed", prior_epochs=20, epochs=1, networks=1)
    assert "on 80 of your rows, where" in str(run.export(tmp_path / "model.onnx"))
    content = pickle.dumps(run)
    assert x[:8].tobytes() not in content
    again = pickle.loads(content).export(tmp_path / "model.onnx")
    assert again.real_rows == 0 < again.rows_checked and "--data FILE" in str(again)
    assert np.array_equal(session(again.path).run(["label"], {"x": x})[0], run.predict(x))


@pytest.mark.parametrize(
    "features",
    [
        lambda x: torch.atleast_2d(x[:, :, None].squeeze()).softmax(1),
        lambda x: torch.cat([2 * part for part in x.split(4000)]),
    ],
    ids=["squeezes a batch of one", "splits a large batch"],
)
def test_code_that_depends_on_the_size_of_the_batch(tmp_path, features):
    x, y = points()
    assert_same_labels(fit(x, y, **SMALL | {"features": features, "prior_epochs": 20}), tmp_path, np.tile(x, (30, 1)))


def test_the_file_leads_with_a_doubt(tmp_path):
    x, y = points(50)
    with pytest.warns(UserWarning, match="may be void"):
        run = fit(ConcatDataset([TensorDataset(torch.tensor(x), torch.tensor(y))] * 2), **SMALL)
    metadata = exported(run, tmp_path).get_modelmeta().custom_metadata_map
    assert metadata["guarantee"].startswith("This certificate may be void")
    assert "copies" in [doubt["topic"] for doubt in json.loads(metadata["doubts"])]


def test_a_feature_map_that_torch_cannot_trace_is_refused(tmp_path):
    run = fit(*points(), **SMALL | {"features": lambda x: np.tanh(x.numpy())})
    with pytest.raises(ValueError, match="cannot export the feature map"):
        run.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_graph_with_errors_the_size_of_half_precision_is_not_written(array_run, tmp_path, monkeypatch):
    file, features = tmp_path / "model.onnx", onnx_classifier._features
    array_run.export(file)
    earlier = file.read_bytes()

    def rounded(graph, *rest):
        return graph.op("Mul", features(graph, *rest), graph.constant(1 + 2**-10, np.float32))

    monkeypatch.setattr(onnx_classifier, "_features", rounded)
    with pytest.raises(ValueError, match="more than the certificate allows for rounding"):
        array_run.export(file)
    assert file.read_bytes() == earlier and list(tmp_path.iterdir()) == [file]


def test_the_graph_refuses_what_predict_refuses(table, table_run, array_run, tmp_path):
    frame, (bars, y) = table[0][:2], pictures(12, 12)
    cases = [
        (table_run, frame.assign(_1=np.inf), "column '_1' holds an infinite"),
        (
            fit(table[0][["_1"]], table[1], **SMALL, prior="normal"),
            pd.DataFrame({"_1": [np.nan]}),
            "column '_1' holds a gap",
        ),
        (array_run, np.full((1, 5), np.nan, np.float32), "x holds NaN"),
        (fit(bars / 255, y, **SMALL), bars / 1, "must run from 0 to 1,"),
        (fit(bars / 1, y, **SMALL), bars / 255, "must run from 0 to 255,"),
    ]
    for run, x, message in cases:
        with pytest.raises(ValueError):
            run.predict(x)
        feed = {name: x[name].to_numpy() for name in x} if isinstance(x, pd.DataFrame) else {"x": x}
        model = exported(run, tmp_path)
        with pytest.raises(Exception, match=message):
            model.run(None, feed)


@pytest.mark.parametrize("content", [b"", b"my notes", onnx.ModelProto(producer_name="other").SerializeToString()])
def test_only_an_earlier_export_is_replaced(array_run, tmp_path, content):
    (file := tmp_path / "model.onnx").write_bytes(content)
    for taken in (file, tmp_path):
        with pytest.raises(FileExistsError, match="not an earlier export"):
            array_run.export(taken)
    assert file.read_bytes() == content


def test_the_callers_torch_settings_change_no_byte(array_run, tmp_path):
    array_run.export(tmp_path / "plain.onnx")
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        array_run.export(tmp_path / "other.onnx")
    assert (tmp_path / "plain.onnx").read_bytes() == (tmp_path / "other.onnx").read_bytes()


def test_the_command_exports_and_says_in_one_line_why_it_cannot(cli, array_run, monkeypatch):
    array_run.save("fixed")
    fit(*points(), width=8, epochs=1, draws=200).save("randomised")
    status, out, err = cli("export", "fixed", "model.onnx")
    assert status == 0 and "model.onnx" in out + err and onnx.load("model.onnx").graph.output[0].name == "label"
    status, _, err = cli("export", "randomised", "other.onnx")
    assert status == 2 and "--predictor fixed" in err and err.count("\n") == 1
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, err = cli("export", "fixed", "other.onnx")
    assert status == 2 and "[onnx]" in err and err.count("\n") == 1


@pytest.mark.parametrize(("file", "cause"), [("plants.csv", "not an earlier export"), ("plants.csv/a", "cannot write")])
def test_train_refuses_a_bad_destination_before_it_trains(cli, plants, file, cause):
    plants.to_csv("plants.csv", index=False)
    status, _, err = cli("train", "plants.csv", "--predictor", "fixed", "--export", file)
    assert status == 2 and cause in err and "Training" not in err
