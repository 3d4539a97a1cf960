"""However a picture is stored, it is read as a viewer shows it, or refused by name."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from wide_stoch_pac.data.hashing import row_hashes
from wide_stoch_pac.pictures import collection as pictures_module
from wide_stoch_pac.pictures.collection import Pictures
from wide_stoch_pac.pictures.decoding import Framing, Header, decode, read_header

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
    assert np.array_equal(decode(saved(GREY.astype(np.uint16) * 257, tmp_path / name)), GREY)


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


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tiff", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillows(tmp_path, name, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    file = saved(RGB, tmp_path / name, exif=tags)
    with Image.open(file) as picture:
        expected = np.asarray(ImageOps.exif_transpose(picture))
    assert expected.shape[:2] == ((14, 10) if orientation > 4 else (10, 14))
    with Image.open(file) as picture:
        for source in (file, picture):
            assert read_header(source) == Header(*expected.shape[:2], True)
            assert np.array_equal(decode(source), expected)


def test_an_animation_gives_its_first_frame_and_says_so(tmp_path):
    file = saved(GREY, tmp_path / "a.gif", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    with pytest.warns(UserWarning, match=r"first frame.*a\.gif"):
        assert torch.equal(Pictures.of([file]).tensor()[0], torch.tensor(GREY) / 255)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    content = bytearray(saved(GREY, tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.png: it has .*more than the 80,000,000 pixels"):
        Pictures.of([tmp_path / "a.png"])


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.bmp", "a.tiff", "a.webp"])
def test_a_cut_file_is_named(tmp_path, name):
    content = saved(np.tile(RGB, (4, 4, 1)), tmp_path / name).read_bytes()
    for length in (0, 9, len(content) // 2):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ValueError, match=f"cannot read a picture.*{name}"):
            Pictures.of([tmp_path / name]).hashes()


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
        expected = torch.tensor(np.asarray(picture.resize(framing.size[::-1], Image.Resampling.BICUBIC))) / 255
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
