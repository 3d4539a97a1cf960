"""A data file is read whole and as it was written, or refused with its cause and in little memory."""

import bz2
import gzip
import io
import json
import lzma
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from wide_stoch_pac.base import memory, unpacking
from wide_stoch_pac.base.unpacking import unpack
from wide_stoch_pac.data.array_files import read_idx, read_npz
from wide_stoch_pac.tables.file_formats import read_file
from wide_stoch_pac.tables.table_files import read_for_training

FRAME = pd.DataFrame({"size": np.arange(14) * 37 % 11 + 0.5, "kind": ["benign", "malignant"] * 7})
TEXT = FRAME.to_csv(index=False, lineterminator="\n").encode()


def written(write, *arguments, **options):
    write(*arguments, stream := io.BytesIO(), **options)
    return stream.getvalue()


def zipped(content, name="table.csv"):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return stream.getvalue()


def tarred(*contents):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for number, content in enumerate(contents):
            (member := tarfile.TarInfo(f"{number}.csv")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


STREAMS = {
    "gz": gzip.compress,
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def damaged(content, step=1):
    """The content cut at each place, and with a bit flipped there."""
    for place in range(6, len(content), step):
        yield content[:place]
        yield content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]


def outcomes(read, contents):
    for content in contents:
        try:
            yield read(content)
        except ValueError as error:
            assert "\n" not in str(error)
            yield "refused"


@pytest.mark.parametrize("pack", STREAMS.values(), ids=STREAMS)
def test_every_stream_of_a_compressed_file_is_whole_or_refused(pack):
    first, second = pack(TEXT[:100]), pack(TEXT[100:])
    assert unpack(first + second) == unpack(first + second + bytes(4)) == unpack(pack(tarred(TEXT))) == TEXT
    changed = [each for each in damaged(first + second) if each != first and each[:10] == first[:10]]
    assert set(outcomes(unpack, changed)) - {TEXT} == {"refused"}


def test_an_archive_is_whole_or_refused():
    assert unpack(zipped(gzip.compress(TEXT))) == unpack(tarred(TEXT)) == TEXT
    assert set(outcomes(unpack, damaged(zipped(TEXT)))) == {TEXT, "refused"}
    two = tarred(TEXT, TEXT)  # the second file must not vanish with its header
    assert set(outcomes(unpack, [two, two[:600], two[:1024], two[:1100], two[:1030] + b"?" + two[1031:]])) == {
        "refused"
    }


def test_a_zst_file_may_start_with_a_frame_to_skip():
    assert unpack(b"\x50\x2a\x4d\x18\x01\0\0\0?" + STREAMS["zst"](TEXT)) == TEXT


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_array_is_not_cut_to_the_shape_that_its_header_claims(save, tmp_path):
    save(path := tmp_path / "a.npz", x=np.ones((3000, 3)), y=np.ones(3000))
    with zipfile.ZipFile(path) as archive:
        x = archive.read("x.npy")
    for shape in (b"(3000, 2), }", b"(9" + b"0" * 14 + b", 3), }"):
        path.write_bytes(zipped(x.replace(b"(3000, 3), }".ljust(len(shape)), shape), "x.npy"))
        with pytest.raises(ValueError, match=r"declares the shape.*truncated or damaged"):
            read_npz(path, labelled=False)


@pytest.mark.parametrize(
    ("content", "step", "checked"),
    [
        (written(FRAME.to_excel, index=False, engine="openpyxl"), 97, slice(None)),
        (written(FRAME.to_parquet, write_page_checksum=True), 7, slice(0, 130)),
        (written(FRAME.to_feather), 61, slice(0, None, 2)),  # it has no checksum, so only the cuts
    ],
    ids=["xlsx", "parquet", "feather"],
)
def test_a_typed_file_is_whole_or_refused(content, step, checked, tmp_path):
    def read(content):
        (path := tmp_path / "table").write_bytes(content)
        table = read_for_training(path)
        return table.x.to_json(orient="values"), *table.y.tolist()

    assert set(outcomes(read, list(damaged(content, step))[checked])) - {read(content)} == {"refused"}


@pytest.mark.parametrize(
    "content",
    [
        TEXT[:-11],
        FRAME.to_json(orient="records", lines=True).encode()[:-4],
        FRAME.to_json(orient="records")[:-1].encode(),
    ],
    ids=["between cells", "JSON lines", "JSON"],
)
def test_text_that_is_cut_in_a_row_is_refused(content, tmp_path):
    (path := tmp_path / "table").write_bytes(content)
    with pytest.raises(ValueError, match="truncated"):
        read_for_training(path)


def test_a_last_line_needs_no_line_break(tmp_path):
    for content, last in ((TEXT[:-1], "malignant"), (TEXT[:-4] + b"\n", "malign"), (TEXT[:-4], "malign")):
        (path := tmp_path / "table").write_bytes(content)
        table = read_for_training(path)
        assert table.y[-1] == last and any("truncated" in note for note in table.notes) == (content == TEXT[:-4])


@pytest.mark.parametrize("name", ["gz", "zst"])
def test_a_small_file_that_unpacks_to_a_gigabyte_is_refused_early(name, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_SMALL", 2**20)
    monkeypatch.setattr(unpacking, "_MOST_RATIO", 20)
    (path := tmp_path / "table").write_bytes(STREAMS[name](b"1,0\n" * 2**18) * 2**10)
    tracemalloc.start()
    try:
        for read in (read_for_training, read_idx):
            with pytest.raises(ValueError, match=r"times its size.*unpack it first"):
                read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def repeated_text():
    return pa.table({"a": pa.DictionaryArray.from_arrays(np.zeros(2000, np.int8), ["x" * 10_000]), "y": [1] * 2000})


TOO_LARGE = {
    "rows": lambda: gzip.compress(b"1,0\n" * 100_000),
    "parquet rows": lambda: written(pa.parquet.write_table, pa.table({"a": np.zeros(100_000)})),
    "feather rows": lambda: written(pa.feather.write_feather, pa.table({"a": np.zeros(100_000)})),
    "parquet text": lambda: written(pa.parquet.write_table, repeated_text(), store_schema=False),
    "feather text": lambda: written(pa.feather.write_feather, repeated_text()),
    "a key for each row": lambda: json.dumps([{str(row): 1} for row in range(1000)]).encode(),
    "sparse ARFF": lambda: b"@relation r\n" + b"@attribute a real\n" * 1000 + b"@data\n" + b"{}\n" * 1000,
}


@pytest.mark.parametrize("make", TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_table_that_cannot_fit_is_refused_before_it_is_built(make, tmp_path, monkeypatch):
    (path := tmp_path / "table").write_bytes(make())
    monkeypatch.setattr(memory, "total_memory", lambda: 1e7)
    monkeypatch.setattr(pd, "DataFrame", None)
    with pytest.raises(ValueError, match=r"would take at least .* and 10 MB can be had"):
        read_file(path, [])


def test_arrays_are_refused_only_if_they_cannot_fit(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "a.npz", x=np.zeros((1000, 500)), y=np.zeros(1000))
    monkeypatch.setattr(memory, "total_memory", lambda: 5e6)
    assert read_npz(path).x.shape == (1000, 500)
    monkeypatch.setattr(memory, "total_memory", lambda: 3e6)
    with pytest.raises(ValueError, match="its arrays would take at least 4 MB"):
        read_npz(path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a process has used")
def test_a_limit_on_the_process_counts(monkeypatch):
    import resource

    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**20 if kind == resource.RLIMIT_DATA else -1, -1))
    assert memory.usable_memory() == 0 < memory.total_memory()


def test_running_out_of_memory_names_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "t.csv").write_bytes(TEXT)
    monkeypatch.setattr(pd, "read_csv", lambda *_, **__: np.empty(2**60, np.uint8))
    with pytest.raises(ValueError, match=r"t\.csv: the memory ran out in reading it"):
        read_for_training(path)
