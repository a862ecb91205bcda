"""Pictures, recordings and prompts as people save them."""

import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
import soundfile
from conftest import WITH_PICTURES
from helpers import cli
from PIL import Image

import etkit
from etkit.inputs import synthetic
from etkit.inputs.messages import Message
from etkit.inputs.pictures import read_image
from etkit.inputs.sounds import read_audio

pytestmark = pytest.mark.quick

PLAIN = synthetic.picture(2, 96, 64).resize((24, 16)).resize((96, 64), Image.Resampling.BICUBIC)
GREY = PLAIN.convert("L")


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PLAIN.rotate(90, expand=True).save(path, exif=exif.tobytes(), quality=98)


def with_hidden_pixels(mode):
    """Transparent on the left, with black under it."""
    image = PLAIN.convert(mode)
    image.paste((0,) * len(mode), (0, 0, 48, 64))
    return image


def on_white(image):
    image = image.convert("RGB")
    image.paste("white", (0, 0, 48, 64))
    return image


PICTURES = {
    "Turned Photo.JPG": (turned, PLAIN),
    "turned.webp": (turned, PLAIN),
    "turned.HEIC": (turned, PLAIN),
    "alpha.png": (with_hidden_pixels("RGBA").save, on_white(PLAIN)),
    "grey alpha.png": (with_hidden_pixels("LA").save, on_white(GREY)),
    "palette.png": (PLAIN.quantize().save, PLAIN),
    "グレー.png": (GREY.save, GREY),
    "16 bit.png": (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save, GREY),
    "32 bit.tif": (GREY.convert("I").save, GREY),
    "16 in 32 bit.tif": (Image.fromarray(np.asarray(GREY).astype(np.int32) * 257).save, GREY),
    "all 31 bits.tif": (Image.fromarray(np.asarray(GREY).astype(np.int32) << 23).save, GREY),
    "float.tif": (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255).save, GREY),
    "float to 255.tif": (GREY.convert("F").save, GREY),
    "cmyk.jpg": (lambda path: PLAIN.convert("CMYK").save(path, quality=98), PLAIN),
    "really a png.jpg": (lambda path: PLAIN.save(path, "PNG"), PLAIN),
}


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_give_the_plain_files_pixels(name, tmp_path):
    pillow_heif.register_heif_opener()
    save, expected = PICTURES[name]
    save(tmp_path / name)
    pixels = np.asarray(read_image(tmp_path / name), float)
    assert pixels.shape == (64, 96, 3) and np.abs(pixels - np.asarray(expected.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (9000, 2), (1, 700)])
@pytest.mark.parametrize("name", WITH_PICTURES)
def test_extreme_shapes(name, size, bundle, original, tmp_path):
    Image.new("RGB", size, "red").save(tmp_path / "a.png")
    options = ["--prompt", "Hi", "--image", tmp_path / "a.png", "--max-new-tokens", 2, "--json"]
    prompter = etkit.load(bundle(name)).prompter
    inputs = prompter.chat([Message("user", "Hi", prompter.read(tmp_path / "a.png"))])
    expected = original(name).generate(**inputs, max_new_tokens=2, do_sample=False)[0, -2:].tolist()
    assert cli("generate", bundle(name), *options).json()["token_ids"] == expected


def test_bad_pictures(bundle, tmp_path):
    PLAIN.save(tmp_path / "whole.png")
    data = (tmp_path / "whole.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20000, 20000) + data[24:29]
    (tmp_path / "huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    (tmp_path / "cut.png").write_bytes(data[:300])
    (tmp_path / "text.png").write_text("hello")
    for name, cause in {
        "huge.png": "limit",
        "cut.png": "damaged",
        "text.png": "not a picture",
        "absent.png": "No such",
    }.items():
        cli("generate", bundle("llava"), "--prompt", "Hi", "--image", tmp_path / name).assert_error(2, name, cause)
    cli("generate", bundle("llama3"), "--prompt", "Hi", "--image", tmp_path / "whole.png").assert_error(
        2, "no image encoder"
    )
    cli("generate", bundle("llava"), "--prompt", "Hi", *["--image", tmp_path / "whole.png"] * 17).assert_error(
        2, "context"
    )


def test_too_many_tiles_are_refused_before_they_are_made(bundle):
    with pytest.raises(etkit.UsageError, match="context"):
        etkit.load(bundle("smolvlm")).prompter.read([PLAIN] * 20)


def tones(rate):
    time = np.arange(2 * rate) / rate
    return (
        0.3 * np.sin(2 * np.pi * 220 * time) * np.sin(np.pi * time / 2) + 0.1 * np.sin(2 * np.pi * 1234 * time)
    ).astype(np.float32)


def write_m4a(path, samples, rate):
    with av.open(str(path), "w", format="ipod") as container:
        stream = container.add_stream("aac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            container.mux(packet)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "PCM_U8"), ("Two Channels.WAV", 44100, 2, "PCM_16"), ("six.wav", 48000, 6, "FLOAT"),
        ("запись.flac", 96000, 2, "PCM_24"), ("a.mp3", 44100, 2, None), ("a.ogg", 22050, 1, "VORBIS"),
        ("opus.ogg", 48000, 2, "OPUS"), ("10:30 memo.m4a", 44100, 2, None),
    ],
)  # fmt: skip
def test_recordings_give_the_plain_files_samples(name, rate, channels, subtype, tmp_path):
    samples = np.tile(tones(rate)[:, None], channels)
    write_m4a(tmp_path / name, samples, rate) if name.endswith("m4a") else soundfile.write(
        tmp_path / name, samples, rate, subtype
    )
    decoded, expected = read_audio(tmp_path / name, 16000, 30), tones(16000)
    assert abs(len(decoded) - len(expected)) < 800
    assert np.abs(decoded[800:31000] - expected[800:31000]).mean() < 0.01


@pytest.mark.parametrize("channels", [6, 8])
def test_speech_in_the_centre_of_surround_sound_keeps_its_level(channels, tmp_path):
    samples = np.zeros((32000, channels), np.float32)
    samples[:, 2], samples[:, 3] = tones(16000), 0.5 * np.sin(np.arange(32000) / 50)  # and a rumble for the subwoofer
    soundfile.write(tmp_path / "film.flac", samples, 16000, "PCM_24")
    np.testing.assert_allclose(read_audio(tmp_path / "film.flac", 16000, 30), tones(16000), atol=1e-5)


@pytest.mark.parametrize("tail", [bytes(2048), b"\xff" * 700, b"TAG" + bytes(125)], ids=["zeros", "ones", "tag"])
def test_what_follows_an_mp3s_last_frame_is_left_out(tail, tmp_path):
    soundfile.write(tmp_path / "a.mp3", tones(16000), 16000)
    (tmp_path / "b.mp3").write_bytes((tmp_path / "a.mp3").read_bytes() + tail)
    np.testing.assert_array_equal(*(read_audio(tmp_path / name, 16000, 30) for name in ("a.mp3", "b.mp3")))


@pytest.mark.parametrize(
    ("dtype", "half", "middle"), [(np.int16, 2**15, 0), (np.int32, 2**31, 0), (np.uint8, 128, 128)]
)
def test_integer_samples_span_their_type(dtype, half, middle):
    samples = (tones(16000).astype(float) * half + middle).round().astype(dtype)
    np.testing.assert_allclose(read_audio(samples, 16000, 30), tones(16000), atol=max(1 / half, 1e-7))


def test_samples_and_pixels_of_no_known_range_are_refused():
    with pytest.raises(etkit.UsageError, match="int64"):
        read_audio(np.array([1, -300, 20]), 16000, 30)
    with pytest.raises(etkit.UsageError, match="reach 9000"):
        read_audio(np.array([1.0, -9000.0]), 16000, 30)
    with pytest.raises(etkit.UsageError, match="from -1000 to 10"):
        read_image(Image.fromarray(np.array([[-1000, 10]], np.float32)))


def test_prompt_files(bundle, tmp_path):
    def reply(*options):
        return cli("generate", bundle("llama3"), *options, "--max-new-tokens", 4, "--json")

    (tmp_path / "a.txt").write_bytes("\ufeff\r\nUn café\r\nsvp\r\n\r\n".encode())
    ours, typed = reply("--prompt-file", tmp_path / "a.txt").json(), reply("--prompt", "Un café\nsvp").json()
    assert (ours["token_ids"], ours["prompt_tokens"]) == (typed["token_ids"], typed["prompt_tokens"])
    (tmp_path / "b.txt").write_bytes("café".encode("utf-16"))
    reply("--prompt-file", tmp_path / "b.txt").assert_error(2, "UTF-8")
    (tmp_path / "c.txt").write_text("word " * 2_000_000)
    reply("--prompt-file", tmp_path / "c.txt").assert_error(2, "too long")


def test_folders_with_any_name(standin, tmp_path):
    folder = etkit.export(model=standin("llama3"), output=tmp_path / "Mes Modèles" / "模型 [1]")
    assert etkit.verify(folder, standin("llama3")).failures() == []
