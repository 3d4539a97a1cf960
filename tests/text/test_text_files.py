"""Text in CSV files and in folders, mostly through the command line."""

from pathlib import Path

import pandas as pd
import pytest
from made_up_texts import sentences
from PIL import Image

from wide_stoch_pac import load
from wide_stoch_pac.data.inputs import as_examples
from wide_stoch_pac.tables.table_files import read_for_training

X, Y = sentences(120)
QUICK = ["--predictor", "fixed", "--prior-epochs", 30, "--epochs", 1, "--width", 40, "--out", "run"]


def write_folder(folder, x=X, y=Y, first=0):
    for row, (text, label) in enumerate(zip(x, y, strict=True), first):
        (file := Path(folder, label, f"author{row // 2}_{row}.txt")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")


def test_a_csv_of_sentences_is_trained_on_verified_and_answered(cli):
    texts = ["#NAME?", "NA", "", '1.50, "or so"\nand more', *X[4:]]
    pd.DataFrame({"intent": Y, "text": texts}).to_csv("messages.csv", index=False)
    status, _, said = cli("train", "messages.csv", *QUICK)
    assert status == 0 and "free text:      'text'" in said and "The label is 'intent', since" in said
    assert cli("verify", "run", "--data", "messages.csv")[0] == 0
    assert read_for_training("messages.csv").x["text"].tolist() == texts

    expected = load("run").predict(texts).tolist()
    assert cli("predict", "run", "messages.csv")[1].split()[1:] == expected
    pd.DataFrame({"text": texts}).to_csv("new.csv", index=False)
    assert cli("predict", "run", "new.csv")[1].split()[1:] == expected
    Path("lines.txt").write_text("".join(text.replace("\n", " ") + "\n" for text in texts), "utf-8")
    assert cli("predict", "run", "lines.txt")[1].split()[1:] == expected
    Path("table.txt").write_text(f"{Y[5]},{X[5]}\n", "utf-8")
    assert "each line" not in cli("predict", "run", "table.txt")[2]


@pytest.mark.parametrize(
    ("given", "kinds"), [(None, ["text", "plain"]), (["shop"], ["identifier", "text"]), ([""], ["identifier", "plain"])]
)
def test_the_flag_overrules_both_ways(tmp_path, given, kinds):
    pd.DataFrame({"note": X, "shop": ["a b", "1.50"] * 60, "label": Y}).to_csv(tmp_path / "a.csv", index=False)
    assert [each.kind for each in read_for_training(tmp_path / "a.csv", text_columns=given).schema.columns] == kinds


def test_a_header_is_found_above_many_classes(tmp_path):
    pd.DataFrame({"text": X, "intent": [f"kind {row % 90}" for row in range(120)]}).to_csv(tmp_path / "a", index=False)
    assert len(read_for_training(tmp_path / "a").x) == 120


def test_a_folder_with_groups_and_a_test_part(cli):
    write_folder("mail/train")
    write_folder("mail/test", *sentences(30, seed=1), first=500)
    status, summary, _ = cli("train", "mail", "--groups", r"author(\d+)", *QUICK)
    run = load("run")
    assert status == 0 and run.facts.grouping.count == 60 and run.facts.test_error == run.error("mail"), summary
    status, checks, _ = cli("verify", "run", "--data", "mail")
    assert status == 0 and "the 60 groups are the data's" in checks

    files, answers = zip(*(line.split(",") for line in cli("predict", "run", "mail/test")[1].split()[1:]), strict=True)
    assert list(answers) == run.predict([Path(file).read_text("utf-8") for file in files]).tolist() and len(files) == 30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_are_decoded(tmp_path, encoding):
    write_folder(tmp_path, ["", "fine"], ["a", "b"])
    (tmp_path / "b" / "z.txt").write_bytes("Où est le reçu ?\r\nMerci".encode(encoding))
    (tmp_path / "b" / ".DS_Store").write_bytes(b"\0")
    x, y = as_examples(tmp_path)
    assert x["text"].tolist() == ["", "fine", "Où est le reçu ?\nMerci"] and y.tolist() == ["a", "b", "b"]
    assert as_examples(list(x.index))[0].equals(x)


def test_a_folder_says_what_it_cannot_read(tmp_path):
    write_folder(tmp_path / "parts", ["one", "two"], ["train", "test"])
    with pytest.raises(ValueError, match="parts of a data set"):
        as_examples(tmp_path / "parts")
    write_folder(folder := tmp_path / "mail", ["one", "two"], ["a", "b"])
    (folder / "a" / "scan.pdf").write_bytes(b"%PDF-")
    with pytest.warns(UserWarning, match=r"not plain text: .*scan\.pdf"):
        assert len(as_examples(folder)[0]) == 2
    (folder / "a" / "scan.pdf").rename(folder / "a" / "scan.txt").write_bytes(b"%PDF-1.4\n\0\x01\x90\x02")
    with pytest.raises(ValueError, match=r"scan\.txt is not text"):
        as_examples(folder)


def test_a_stray_quotation_mark_does_not_swallow_rows_in_silence(tmp_path):
    texts = [*X[:3], f'"{X[3]}', X[4], 'six foot 2"', *X[6:]]
    (file := tmp_path / "a.tsv").write_text("".join(map("{}\t{}\n".format, ["text", *texts], ["intent", *Y])), "utf-8")
    assert any("Lines 5 to 7 were read as one row" in note for note in read_for_training(file).notes)


def test_a_stray_picture_does_not_hide_a_folder_of_texts(tmp_path):
    write_folder(tmp_path)
    Image.new("L", (8, 8)).save(tmp_path / "logo.png")
    with pytest.warns(UserWarning, match=r"not plain text: .*logo\.png"):
        assert len(as_examples(tmp_path, None)[0]) == len(X)


def test_each_folder_is_listed_once_in_a_reading(cli, monkeypatch):
    write_folder("mail")
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: listed.append(folder.name) or iterdir(folder))
    assert cli("train", "mail", *QUICK, "--prior-epochs", 1)[0] == 0
    assert [listed.count(label) for label in set(Y)] == [1] * len(set(Y))
