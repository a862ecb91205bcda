"""Pictures of any shape, and low detail."""

import sys

import pytest
import torch
from app_process import run_app
from helpers import ROOT, assert_same_generation, cli, templated
from hypothesis import given, settings, strategies
from PIL import Image

import etkit
from etkit.capture.families import native
from etkit.inputs import cells, synthetic

NATIVE = [
    pytest.param(name, marks=pytest.mark.xdist_group(name))
    for name in ("qwen3-vl", "qwen3.5-vision", "lfm2-vl", "gemma4-multimodal")
]
QUESTION = "text", "What is this?"


@pytest.fixture(scope="module")
def published(standin, tmp_path_factory):
    """A bundle with the default limits, which are the published processor's for pictures of these sizes."""
    made = {}

    def export(name):
        if name not in made:
            made[name] = etkit.export(model=standin(name), output=tmp_path_factory.mktemp("b") / "b", quantize="none")
        return made[name]

    return export


@pytest.mark.parametrize("name", NATIVE)
def test_a_wide_and_a_tall_picture_from_the_checkpoints_own_processor(name, published, standin, original):
    """LFM2-VL cuts the wide one into tiles."""
    wide, tall = synthetic.picture(1, 1300, 420), synthetic.picture(2, 230, 500)
    inputs = templated(standin(name), ("image", wide), ("text", "And now"), ("image", tall), QUESTION)
    model = etkit.load(published(name))
    expected = assert_same_generation(model, original(name), inputs, steps=8, tolerance=2e-3)[0, -8:]
    parts = [{"type": "image", "image": wide}, "And now", {"type": "image", "image": tall}, QUESTION[1]]
    reply = model.chat().send(parts, max_new_tokens=8)
    assert (reply.token_ids, reply.prompt_tokens) == (expected.tolist(), inputs["input_ids"].shape[1])


@pytest.mark.parametrize("name", NATIVE)
def test_any_shape_gives_the_originals_logits(name, bundle, original):
    model = etkit.load(bundle(name))

    @settings(max_examples=6, derandomize=True, deadline=None, database=None)
    @given(strategies.integers(20, 600), strategies.integers(20, 600))
    def check(width, height):
        inputs = templated(bundle(name), ("image", synthetic.picture(3, width, height)), QUESTION)
        assert_same_generation(model, original(name), inputs, steps=2, tolerance=2e-3)

    check()


@pytest.mark.parametrize("name", NATIVE)
def test_an_app_makes_the_processors_units(name, published, monkeypatch):
    """By the bundle's rule. Flat colour hides the small differences between two libraries' filters."""
    monkeypatch.syspath_prepend(ROOT / "runners")
    monkeypatch.delitem(sys.modules, "pictures", raising=False)
    from pictures import tiles

    model = etkit.load(published(name))
    medium = model.manifest.media[0].model_dump()

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(strategies.integers(40, 1700), strategies.integers(40, 1700), strategies.sampled_from(["high", "low"]))
    def check(width, height, detail):
        picture = Image.new("RGB", (width, height), "teal")
        inputs = model.prompter.chat([model.prompter.message([("image", picture)], detail)])
        grids = [(unit.data[0, 0, -1, -2:] + 1).tolist() for unit in model.prompter.prompt(inputs).units]
        made = [
            part for part in tiles(picture, medium["preparation"], medium, detail == "low") if not isinstance(part, str)
        ]
        assert [[tile.height / medium["cell"], tile.width / medium["cell"]] for tile in made] == grids

    check()


@pytest.mark.parametrize(
    ("name", "size"), [("qwen3.5-vision", (448, 224)), ("lfm2-vl", (1536, 512)), ("gemma4-multimodal", (1056, 576))]
)
def test_the_stock_runner_takes_a_picture_of_any_shape(name, size, published, tmp_path):
    synthetic.picture(1, *size).save(tmp_path / "a.png")
    options = ["--image", tmp_path / "a.png", "--say", QUESTION[1], "--max-new-tokens", 8]
    [turn] = run_app("stock_multimodal", published(name), *options)
    assert (
        turn["text"]
        == etkit.load(published(name)).chat().send(QUESTION[1], [tmp_path / "a.png"], max_new_tokens=8).text
    )


@pytest.mark.parametrize(
    ("name", "size"), [("qwen3-vl", (64, 96)), ("lfm2-vl", (256, 320)), ("gemma4-multimodal", (336, 480))]
)
def test_image_size_fixes_one_size(name, size, standin, original, tmp_path):
    folder = etkit.export(model=standin(name), output=tmp_path / "b", quantize="none", image_size=size, context=1024)
    model = etkit.load(folder)
    medium = model.manifest.media[0]
    assert (medium.unit_shape, medium.cell, medium.video) == ((1, 3, *size), None, None)
    turn = model.prompter.message([("image", synthetic.picture(0, 500, 100)), QUESTION])
    assert_same_generation(model, original(name), model.prompter.chat([turn]), steps=4)


@pytest.mark.xdist_group("qwen3-vl")
def test_a_picture_past_the_limit_is_scaled_down_or_refused(bundle, standin):
    model, picture = etkit.load(bundle("qwen3-vl")), synthetic.picture(0, 800, 600)
    [unit] = model.prompter.prompt(model.prompter.chat([model.prompter.message([("image", picture)])])).units
    assert len(unit.positions) == model.manifest.media[0].tokens_per_unit == 48
    with pytest.raises(etkit.UsageError, match="takes 475 positions, and this bundle's limit is 48"):
        model.generate(**templated(standin("qwen3-vl"), ("image", picture)), max_new_tokens=1)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gemma4-multimodal", {"image_tokens": 100}, "Choose from .70, 140"),
        ("gemma4-multimodal", {"clip_seconds": 31}, "up to 30 s"),
        ("qwen3-vl", {"image_size": (300, 300)}, "scales that to .288, 288"),
        ("qwen3-vl", {"image_size": (320, 320), "image_tokens": 64}, "`image_tokens` has no effect"),
        ("llava", {"image_tokens": 64}, "`image_tokens` has no effect"),
    ],
)
def test_a_limit_that_cannot_be_met(name, options, cause, standin, tmp_path):
    with pytest.raises(etkit.UsageError, match=cause):
        etkit.export(model=standin(name), output=tmp_path / "b", **options)


def test_rows_and_columns_swapped_fail_the_check(standin, tmp_path, monkeypatch):
    monkeypatch.setattr(native.Patched, "grid", property(lambda picture: picture.places[-1:].flip(1) + 1))
    with pytest.raises(etkit.CheckError, match="encoder"):
        etkit.export(model=standin("qwen3.5-vision"), output=tmp_path / "b", quantize="none", context=512)


@pytest.mark.quick
def test_each_cell_holds_its_own_pixels_and_place():
    frames = torch.randn(2, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    for line in cells.as_unit(frames, 4)[0].unbind(1):
        row, column = (4 * int(place) for place in line[0, -2:])
        assert torch.equal(line[:, :-2], frames[:, :, row : row + 4, column : column + 4].transpose(0, 1).flatten(1))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("lfm2-vl", {"do_image_splitting": False}),
        ("gemma4-multimodal", {"max_soft_tokens": 70}),
        ("qwen3.5-vision", {"size": {"shortest_edge": 65536, "longest_edge": 262144}}),
    ],
)
def test_low_detail_is_the_processors_own_small_form(name, options, published, standin, tmp_path):
    synthetic.picture(0, 1300, 700).save(tmp_path / "a.png")
    parts, prompter = [("image", tmp_path / "a.png"), QUESTION], etkit.load(published(name)).prompter
    low = prompter.prompt(templated(standin(name), *parts, **options))
    high = prompter.prompt(templated(standin(name), *parts))
    assert len(low.units) == 1 and len(low.units[0].positions) <= sum(len(unit.positions) for unit in high.units) / 3
    # Each turn of one conversation keeps its own detail.
    turns = [prompter.message(parts, "low"), prompter.message([("text", "Yes.")], role="assistant")]
    both = prompter.prompt(prompter.chat([*turns, prompter.message(parts)]))
    for found, expected in zip(both.units, low.units + high.units, strict=True):
        assert torch.equal(found.data, expected.data)
    generate = ["generate", published(name), "--image", parts[0][1], "--prompt", QUESTION[1], "--max-new-tokens", 1]
    assert cli(*generate, "--detail", "low", "--json").json()["prompt_tokens"] == len(low.input_ids)


def test_an_unknown_detail_is_refused(bundle):
    with pytest.raises(etkit.UsageError, match="'low' or 'high'"):
        etkit.load(bundle("llava")).chat().send("Hi", detail="medium")


def test_low_detail_takes_what_high_detail_takes(published):
    """Scaled down, this picture would be narrower than Qwen's processor allows."""
    reply = (
        etkit.load(published("qwen3.5-vision"))
        .chat()
        .send("Hi", Image.new("RGB", (20000, 110)), detail="low", max_new_tokens=1)
    )
    assert 200 < reply.prompt_tokens < 300
