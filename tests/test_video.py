"""Videos: the processor's frames and times, from files as phones save them."""

import sys

import av
import pytest
import torch
from app_process import run_app
from helpers import ROOT, assert_same_generation, cli, templated, write_sound, write_video
from hypothesis import given, settings, strategies
from PIL import Image

import etkit
from etkit.inputs import synthetic
from etkit.inputs.videos import Footage

NAMES = ("smolvlm2", "qwen3-vl", "qwen3.5-vision", "gemma4-multimodal")
TAKE_VIDEO = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in NAMES]
QUESTION = "text", "What happens?"


@pytest.fixture(scope="module")
def roomy(bundle):
    return lambda name: bundle(name, context=4096, chunk=64)


def units_of(model, *parts):
    return model.prompter.prompt(model.prompter.chat([model.prompter.message(parts)])).units


@pytest.mark.parametrize("name", TAKE_VIDEO)
def test_a_video_gives_the_originals_logits(name, roomy, original, tmp_path):
    """Qwen takes an odd number of its frames, and so repeats the last."""
    file, model = write_video(tmp_path / "a.mp4", frames=45, rate=10), etkit.load(roomy(name))
    inputs = templated(roomy(name), ("video", file), QUESTION)
    expected = assert_same_generation(model, original(name), inputs, steps=6, tolerance=2e-3)[0, -6:].tolist()
    own = model.prompter.chat([model.prompter.message([("video", file), QUESTION])])
    assert own.keys() == inputs.keys() and all(torch.equal(own[key], inputs[key]) for key in own)
    assert model.chat().send(QUESTION[1], videos=[file], max_new_tokens=6).token_ids == expected
    run = ["generate", roomy(name), "--video", file, "--prompt", QUESTION[1], "--max-new-tokens", 6, "--json"]
    assert cli(*run).json()["token_ids"] == expected


@pytest.mark.parametrize(
    ("name", "size"), [("smolvlm2", (32, 32)), ("qwen3.5-vision", (160, 96)), ("gemma4-multimodal", (480, 336))]
)
def test_the_stock_runner_takes_a_video(name, size, roomy, tmp_path):
    """At sizes that need no resizing, where an app's filter may differ."""
    file = write_video(tmp_path / "a.mov", frames=7, rate=2, size=size, rotation=90)
    [turn] = run_app("stock_multimodal", roomy(name), "--video", file, "--say", QUESTION[1], "--max-new-tokens", 8)
    model = etkit.load(roomy(name))
    ids = model.prompter.chat([model.prompter.message([("video", file), QUESTION])])["input_ids"][0]
    texts = "".join(segment for segment in turn["segments"] if isinstance(segment, str))
    assert texts == model.tokenizer.decode(ids[ids != model.manifest.media[0].video.placeholder_id])
    assert turn["text"] == model.chat().send(QUESTION[1], videos=[file], max_new_tokens=8).text


@pytest.mark.parametrize("name", TAKE_VIDEO)
def test_an_app_takes_the_processors_frames_at_its_size(name, roomy, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "runners")
    for module in ("pictures", "videos"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    from videos import frame_rule, sampled, tiles

    model = etkit.load(roomy(name))
    medium, adapter = model.manifest.media[0].model_dump(), model.prompter.adapter
    sides = strategies.integers(40, 700)

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(strategies.integers(2, 9000), strategies.sampled_from([15, 24, 30000 / 1001, 60]), sides, sides)
    def check(total, rate, width, height):
        indices = adapter.frame_indices({"total_num_frames": total, "fps": rate, "duration": total / rate})
        assert sampled(total, rate, medium["video"]["sampling"]) == indices
        expected = adapter.resized_frame(torch.zeros(3, height, width, dtype=torch.uint8), len(indices))
        *_, frame = tiles(Image.new("RGB", (width, height)), frame_rule(medium["video"], len(indices)), medium)
        assert (frame.height, frame.width) == expected.shape[1:]

    check()


@pytest.mark.parametrize("name", TAKE_VIDEO)
def test_videos_of_two_lengths_and_a_picture_in_one_conversation(name, roomy, tmp_path):
    model, picture = etkit.load(roomy(name)), synthetic.picture(0, 90, 60)
    short, long = (write_video(tmp_path / f"{frames}.mp4", frames, rate=2, seed=frames) for frames in (4, 8))
    for parts in ([("video", short), ("video", long)], [("video", short), ("image", picture), ("video", long)]):
        apart = [unit for part in parts for unit in units_of(model, part)]
        for found, expected in zip(units_of(model, *parts), apart, strict=True):
            assert torch.equal(found.data, expected.data)
    lines = f"/video {short}\nWhat happens?\n/video {long}\nAnd now?\n"
    outcome = cli("chat", roomy(name), "--max-new-tokens", 3, stdin=lines)
    assert "Error" not in outcome.err and outcome.out.count("\n") >= 2


@pytest.mark.quick
@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_phones_video_is_upright(rotation, tmp_path):
    plain, turned = (write_video(tmp_path / f"{n}.mov", 4, codec="png", rotation=n) for n in (0, rotation))
    for expected, found in zip(*(Footage(file, 60).frames([0, 3]) for file in (plain, turned)), strict=True):
        assert found.shape == (3, 96, 160) and torch.equal(found, expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("suffix", "codec"), [("webm", "libvpx-vp9"), ("mkv", "libx264"), ("avi", "mpeg4"), ("ts", "libx264")]
)
def test_other_containers_give_the_same_frames_and_times(suffix, codec, tmp_path):
    lossless = Footage(write_video(tmp_path / "a.mov", 20, 10, codec="png"), 60)
    other = Footage(write_video(tmp_path / f"a.{suffix}", 20, 10, codec=codec), 60)
    assert (other.count, other.rate) == (20, pytest.approx(10))
    expected = torch.stack([*lossless.frames(range(20))]).float()
    nearest = [int((expected - frame).abs().mean((1, 2, 3)).argmin()) for frame in other.frames([0, 7, 19])]
    assert nearest == [0, 7, 19]


@pytest.mark.quick
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("is_open", [0, 1])
def test_seeking_finds_the_frames_of_plain_decoding(suffix, is_open, tmp_path):
    """In an open group, frames before a keyframe are predicted from it."""
    coding = {"x264-params": f"keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop={is_open}"}
    file = write_video(tmp_path / f"a.{suffix}", 120, 30, coding=coding)
    with av.open(file) as container:
        expected = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(strategies.sets(strategies.integers(0, 119), min_size=1, max_size=6).map(sorted))
    def check(indices):
        for index, frame in zip(indices, Footage(file, 60).frames(indices), strict=True):
            assert torch.equal(frame.permute(1, 2, 0), expected[index])

    check()


@pytest.mark.quick
@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_white_goes_behind_a_transparent_frame(suffix, tmp_path):
    frames = [Image.new("RGBA", (32, 32)) for _ in range(2)]
    for number, frame in enumerate(frames):
        frame.putpixel((number, 0), (0, 0, 0, 255))
    frames[0].save(tmp_path / f"a.{suffix}", save_all=True, append_images=frames[1:], duration=500)
    [first] = Footage(tmp_path / f"a.{suffix}", 60).frames([0])
    assert first[:, 0, :2].tolist() == [[0, 255]] * 3


def cut(file, share=0.6):
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    return file


BAD = {
    "No such file": lambda folder: folder / "a.mp4",
    "it is empty": lambda folder: cut(write_video(folder / "a.mp4"), 0),
    "Invalid data": lambda folder: cut(write_video(folder / "a.mp4")),
    "cut short": lambda folder: cut(write_video(folder / "a.mov", codec="png", movflags="faststart")),
    "it is cut short": lambda folder: cut(write_video(folder / "a.mkv", codec="ffv1")),
    "no video track": lambda folder: write_sound(folder / "a.wav", 1),
    "only one frame": lambda folder: synthetic.picture(0, 64, 64).save(folder / "a.png") or folder / "a.png",
    "it is text": lambda folder: (folder / "a.txt").write_text("hello there\n" * 900) and folder / "a.txt",
    "up to 600 s": lambda folder: write_video(folder / "a.mp4", 700, rate=1, size=(32, 32)),
    "larger --context": lambda folder: write_video(folder / "a.mp4", 40),
}


@pytest.mark.xdist_group("gemma4-multimodal")
@pytest.mark.parametrize("cause", BAD)
def test_a_bad_video_gets_a_short_error(cause, bundle, tmp_path):
    cli("generate", bundle("gemma4-multimodal"), "--video", BAD[cause](tmp_path)).assert_error(2, cause)


def test_a_bundle_that_takes_no_video(bundle, tmp_path):
    cli("generate", bundle("llava"), "--video", write_video(tmp_path / "a.mp4")).assert_error(2, "takes no video")


@pytest.mark.xdist_group("smolvlm2")
def test_only_the_sampled_frames_are_kept_and_at_the_encoders_size(roomy, tmp_path):
    [frames] = etkit.load(roomy("smolvlm2")).prompter.read(videos=[write_video(tmp_path / "a.mp4", 60, 20, (640, 480))])
    assert frames.pixels.shape == (3, 3, 32, 32) and frames.metadata["frames_indices"] == [0, 29, 59]
