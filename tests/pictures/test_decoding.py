"""However a picture is stored, it is read as a viewer shows it, or refused by name."""

import hashlib
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from wide_stoch_pac.data.hashing import RowHashes, row_hashes
from wide_stoch_pac.data.inputs import as_examples
from wide_stoch_pac.pictures import collection as pictures_module
from wide_stoch_pac.pictures.collection import Pictures
from wide_stoch_pac.pictures.decoding import PILLOWS_ORDERS, UNRECORDED_RESIZING, Framing, decode
from wide_stoch_pac.pictures.opening import read_header

RGB = np.random.RandomState(0).randint(256, size=(10, 14, 3)).astype(np.uint8)
GREY = RGB[..., 0]


def saved(picture, path, **options):
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tiff", "a.ppm", "a.webp"])
def test_lossless_formats_give_the_same_bytes(tmp_path, name):
    assert np.array_equal(decode(saved(RGB, tmp_path / name, lossless=True)), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    deep = GREY.astype(np.int32 if name == "a.pgm" else np.uint16) * 257
    assert np.array_equal(decode(saved(deep, tmp_path / name)), GREY)


def test_floats_bits_and_cmyk(tmp_path):
    assert np.array_equal(decode(saved((GREY / 255).astype(np.float32), tmp_path / "a.tiff")), GREY)
    assert np.array_equal(decode(saved(GREY > 99, tmp_path / "a.png")), 255 * (GREY > 99))
    inks = Image.frombytes("CMYK", (14, 10), np.dstack([255 - RGB, 0 * GREY]).tobytes())
    assert np.array_equal(decode(saved(inks, tmp_path / "b.tiff")), RGB)
    flat = Image.new("CMYK", (16, 16), (255, 0, 255, 0))
    assert np.abs(np.asarray(decode(saved(flat, tmp_path / "b.jpg"))) - np.array([0, 255, 0])).max() <= 2
    with pytest.raises(ValueError, match="from 0 to 1 or from 0 to 255"):
        decode(saved(GREY.astype(np.float32) - 9, tmp_path / "c.tiff"))


def test_a_palette_is_looked_up_and_a_grey_one_is_grey(tmp_path):
    for table, colour in ((RGB.reshape(-1, 3)[:16], True), (np.repeat(GREY.ravel()[:16, None], 3, 1), False)):
        indexed = Image.fromarray(GREY % 16)
        indexed.putpalette(table.tobytes())
        file = saved(indexed, tmp_path / "a.png")
        assert read_header(file).colour == colour
        assert np.array_equal(decode(file), table[GREY % 16] if colour else table[GREY % 16, 0])


def test_whatever_is_transparent_is_laid_on_white(tmp_path):
    alpha = RGB[::-1, :, :1]
    expected = RGB * (alpha / 255) + (255 - alpha)
    assert np.abs(decode(saved(np.dstack([RGB, alpha]), tmp_path / "a.png")) - expected).max() <= 1
    assert np.abs(decode(saved(np.dstack([GREY, alpha]), tmp_path / "b.png")) - expected[..., 0]).max() <= 1
    keyed = saved(GREY, tmp_path / "c.png", transparency=int(GREY[0, 0]))
    assert np.array_equal(decode(keyed), np.where(GREY[0, 0] == GREY, 255, GREY))


def tagged(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        *((name, RGB, {}) for name in ("a.png", "a.jpg", "a.tiff", "a.webp")),
        *(("a.tiff", pixels, {}) for pixels in (GREY, GREY * np.uint16(257), np.dstack([RGB, GREY]))),
        ("a.tiff", GREY, {"compression": "tiff_lzw"}),
    ],
)
def test_every_orientation_is_turned_upright(tmp_path, name, pixels, options):
    stored = np.asarray(decode(saved(pixels, tmp_path / name, **options)))
    across = stored.swapaxes(0, 1)
    shown = [each[::down, ::right] for each in (stored, across) for down, right in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
    for orientation, expected in enumerate(shown, 1):
        file = saved(pixels, tmp_path / name, exif=tagged(orientation), **options)
        with Image.open(file) as picture:
            for source in (file, picture):
                assert read_header(source)[:2] == expected.shape[:2]
                assert np.array_equal(decode(source), expected)


def grey_tiff(path, content, bits, photometric, floats=False):
    """An uncompressed TIFF of GREY's size, written by hand, since Pillow writes neither 12 bits nor white as zero."""
    tags = {256: 14, 257: 10, 258: bits, 259: 1, 262: photometric, 273: 8, 279: len(content), 339: 1 + 2 * floats}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + b"\x08\0" + entries + bytes(4))
    return path


def test_a_tiff_says_how_many_bits_it_has_and_which_end_is_white(tmp_path):
    twelve = bytes.fromhex("".join(f"{round(level * 4095 / 255):03x}" for level in GREY.ravel().tolist()))
    files = [
        grey_tiff(tmp_path / "12.tif", twelve, 12, 1),
        grey_tiff(tmp_path / "8.tif", (~GREY).tobytes(), 8, 0),
        grey_tiff(tmp_path / "16.tif", (~GREY * np.uint16(257)).astype("<u2").tobytes(), 16, 0),
        grey_tiff(tmp_path / "32.tif", (~GREY / 255).astype("<f4").tobytes(), 32, 0, floats=True),
    ]
    pictures = Pictures.of(files)
    assert (pictures.tensor() == torch.tensor(GREY) / 255).all()

    released = pictures.framed(Framing((10, 14), False, resizing=UNRECORDED_RESIZING))
    dark, *others = (255 * released.tensor()).round().numpy()
    assert dark.max() == 16 and np.array_equal(others, [GREY, ~GREY, ~GREY])
    assert np.array_equal(pictures.hashes()[1], released.hashes()[1])  # by which an old prior knows its rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pixels", [GREY.astype(np.uint16) * 16, GREY.astype(np.int32), (GREY / 9999).astype(np.float32)]
)
def test_deep_pictures_that_come_out_nearly_black_are_named_once(tmp_path, pixels):
    faint, bright = saved(pixels, tmp_path / "faint.tif"), saved(GREY * np.uint16(257), tmp_path / "bright.tif")
    pictures = Pictures.of([faint, bright, faint])
    with pytest.warns(UserWarning, match=r"nearly black.*faint\.tif"):
        pictures.hashes()
    pictures.tensor()
    Pictures.of([faint, bright, saved(GREY // 99, tmp_path / "mask.png")]).hashes()


def test_pictures_that_only_rounding_made_equal_are_no_duplicates(tmp_path):
    files = [saved(GREY.astype(np.uint16) // step, tmp_path / f"{n}.png") for n, step in enumerate((3, 4, 5, 5))]
    with pytest.warns(UserWarning, match="nearly black"):
        hashes = RowHashes.of(Pictures.of(files))
    assert len(set(hashes.exact)) == 1 and hashes.duplicates == 1
    assert hashes.class_duplicates(torch.tensor([0, 0, 1, 1])).tolist() == [0, 1]


TALL = [(np.arange(h * w).reshape(h, w) ** 2 % 251).astype(np.uint8) for h, w in ((90, 37), (20, 70), (620, 6), (9, 7))]


def test_resizing_gives_the_bytes_that_it_gives_under_any_other_pillow():
    """The digest is that of a single call to `resize` under Pillow 10.1."""
    framed = b"".join(Framing((16, 20), False)(Image.fromarray(each)).tobytes() for each in TALL)
    assert hashlib.sha256(framed).hexdigest()[:16] == "41d34bc4a17a6e2c"


def test_one_of_the_listed_orders_is_that_of_the_installed_pillow():
    pictures = [Image.fromarray(TALL[0][:height, :width]) for height in range(12, 30) for width in range(14, 28)]
    pictures += map(Image.fromarray, TALL)
    found = {
        order: b"".join(Framing((16, 20), False, resizing=order)(each).tobytes() for each in pictures)
        for order in (UNRECORDED_RESIZING, *PILLOWS_ORDERS)
    }
    assert found.pop(UNRECORDED_RESIZING) in found.values() and len(set(found.values())) == 3


def test_an_orientation_in_xmp_alone_is_ignored():
    picture = Image.fromarray(RGB)
    picture.info["XML:com.adobe.xmp"] = '<rdf:Description tiff:Orientation="6"/>'
    assert np.array_equal(decode(picture), RGB)


def test_an_animation_gives_its_first_frame_and_says_so(tmp_path):
    file = saved(GREY, tmp_path / "a.gif", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    with pytest.warns(UserWarning, match=r"first frame.*a\.gif"):
        assert torch.equal(Pictures.of([file]).tensor()[0], torch.tensor(GREY) / 255)


@pytest.mark.parametrize("size", [(9_000, 9_000), (10_000, 10_000), (60_000, 60_000), (1, 70_000_000)])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, size):
    content = bytearray(saved(GREY, tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", *size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.png: it has .*(more than the 80,000,000 pixels|at most 100,000)"):
        Pictures.of([tmp_path / "a.png"])


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.bmp", "a.tiff", "a.webp"])
@pytest.mark.parametrize("forgiving", [False, True])
def test_a_cut_file_is_named(tmp_path, name, forgiving, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgiving)
    content = saved(np.tile(RGB, (4, 4, 1)), tmp_path / name).read_bytes()
    for length in (0, 9, len(content) // 2):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ValueError, match=f"cannot read a picture.*{name}"):
            Pictures.of([tmp_path / name]).hashes()
    if name in ("a.png", "a.jpg"):
        with Image.open(tmp_path / name) as unread, pytest.raises(ValueError, match=f"{name}: it is truncated"):
            as_examples([unread])
    assert ImageFile.LOAD_TRUNCATED_IMAGES is forgiving


def test_a_jpeg_may_be_padded_with_zeros_but_not_in_place_of_its_end(tmp_path):
    content = saved(np.tile(RGB, (4, 4, 1)), file := tmp_path / "a.jpg").read_bytes()
    file.write_bytes(content + bytes(5000))
    assert read_header(file) == (40, 56, True, False)
    file.write_bytes(content[:-200] + bytes(5000))
    with pytest.raises(ValueError, match="truncated"):
        read_header(file)


@pytest.mark.parametrize("mode", ["L", "P"])
def test_no_flipped_bit_in_a_png_passes(tmp_path, mode):
    content = saved(Image.fromarray(GREY).convert(mode), file := tmp_path / "a.png").read_bytes()
    for place in range(0, len(content) - 12, 7):
        file.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(ValueError, match=r"a\.png"):
            Pictures.of([file])


def test_every_damaged_file_is_counted_at_once(tmp_path):
    for number in range(7):
        (tmp_path / f"{number}.jpg").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match=r"cannot read 7 pictures.*0\.jpg.*and 2 more"):
        Pictures.of(sorted(tmp_path.iterdir()))


def test_a_file_an_image_and_an_array_are_framed_alike(tmp_path):
    first = RGB.transpose(2, 0, 1)
    sources = [saved(RGB, tmp_path / "a.png"), Image.fromarray(RGB), RGB, first, first / 255, RGB.astype(float)]
    for framing in (Framing((7, 20), True), Framing((6, 6), False)):
        pictures = Pictures.of(sources).framed(framing)
        picture = Image.fromarray(RGB).convert("RGB" if framing.colour else "L")
        height, width = framing.size
        expected = torch.tensor(np.asarray(picture.resize((width, 10)).resize((width, height)))) / 255
        assert all(torch.equal(each.movedim(0, -1) if framing.colour else each, expected) for each in pictures.tensor())
        assert np.array_equal(pictures.hashes()[0], row_hashes(pictures.tensor()))


def test_large_sets_are_decoded_in_batches_and_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures_module, "KEPT_BYTES", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    files = [saved(np.full((120, 120, 3), shade, np.uint8), tmp_path / f"{shade}.png") for shade in range(40)]
    pictures, sizes = Pictures.of(files).framed(Framing((224, 224), True)), []
    means = pictures.map(lambda batch: sizes.append(len(batch)) or batch.mean((1, 2, 3)))
    assert max(sizes) <= 16 and torch.allclose(255 * means, torch.arange(40.0), atol=1e-3)
    pictures[:3].hashes()
    saved(RGB, files[1])
    with pytest.raises(ValueError, match=r"1\.png: it has changed"):
        pictures[:3].tensor()
