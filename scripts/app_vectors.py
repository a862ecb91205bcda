"""Write the test vectors that hold the app code of every language to what transformers does.

python scripts/app_vectors.py FOLDER

FOLDER gets small bundles, and vectors.json with a list for each of these. Names in it are of files in FOLDER.

prompts   `bundle`, `system`, `tools`, `thinking` and `messages`; and the template's `prompt` on that `day`
replies   `bundle`, `tools`, the prompt's end `before`, and what the model `said`; its `text`, `thinking`, `calls`, and
          the number of `malformed` ones
tiles     `bundle`, a `picture` and `is_low`; and the processor's `tiles`. Each of those has a `width`, a `height`, and
          mostly a `file` of RGB bytes. A tile's bytes may differ by TILE_ERROR on average.
samples   a `file` of interleaved little-endian float32, its `rate` and `channels`; and `mono`, the same at 16,000 Hz.
          The root mean square of the difference may be SAMPLE_ERROR.
pieces    `bundle`, `stop_texts`, and `tokens` as `bytes` and as the vocabulary `spelt` them; and their `text`
"""

import argparse
import datetime
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import standin_templates as templates
import standins
import transformers
from PIL import Image
from standin_processors import make_tokenizer
from standin_shapes import EXPORT_OPTIONS
from transformers.convert_slow_tokenizer import bytes_to_unicode

import etkit
from etkit.inputs import synthetic
from etkit.runtime.reading import ReplyReader, regions_of

TILE_ERROR, SAMPLE_ERROR = 2.0, 0.005
Vector = dict[str, Any]

_TEMPLATES = {
    "tagged": templates.TAGGED,
    "listed": templates.LISTED,
    "bare": templates.BARE,
    "opened": templates.OPENED,
}
_WITH_PICTURES = ["smolvlm", "llava", "gemma3-vision", "qwen3-vl", "lfm2-vl", "gemma4-multimodal"]
_PROPERTIES = {
    "port": {"type": "string", "description": 'It\'s "où", or\n語 \\ 🙂'},
    "days": {"type": "number", "default": 1.5, "minimum": 0, "nullable": True, "examples": [], "not": {}, "x": None},
}
_TOOLS: list[Vector] = [
    {"type": "function", "function": {"name": "tide", "parameters": {"properties": _PROPERTIES, "required": ["port"]}}},
    {"name": "moon", "description": "The moon's phase"},
]
_CALL = '{"name": "tide", "arguments": {"port": "Brest", "days": [2, true]}}'
_CALLS = {
    "tagged": f"<tool_call>{_CALL}</tool_call>",
    "listed": f"<|tool_call|>[{_CALL}]",
    "bare": _CALL.replace("arguments", "parameters"),
}


def _export(name: str, folder: Path, scratch: Path) -> None:
    standin, options = "llama3" if name in _TEMPLATES else name, {}
    if name in _TEMPLATES:
        options["processor"] = make_tokenizer()
        options["processor"].chat_template = _TEMPLATES[name]
    options |= {"context": 1024} | EXPORT_OPTIONS.get(standin, {})
    source = standins.write(standin, scratch / name)
    etkit.export(model=source, output=folder / name, quantize="none", check=False, force=True, **options)


def _prompts(folder: Path) -> Iterator[Vector]:
    question = {"role": "user", "content": "Un café, 🙂 $x {y}?"}
    for name, system in itertools.product(_TEMPLATES, [None, "Be brief."]):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name)
        cases: list[tuple[Any, Any, list[Vector]]] = [
            ([], None, [question]),
            ([], None, [question, {"role": "assistant", "content": "Oui."}, question]),
        ]
        if name in _CALLS:
            results = [{"role": "tool", "content": text} for text in ('{"at": "6:00"}', "Two\nlines")]
            cases += [(_TOOLS, None, [question, {"role": "assistant", "content": _CALLS[name]}, *results])]
        if name == "tagged":
            cases += [(_TOOLS, choice, [question]) for choice in (True, False)]
        for tools, thinking, messages in cases:
            whole = [{"role": "system", "content": system}] * bool(system) + messages
            options = {"tools": tools or None, "enable_thinking": thinking, "add_generation_prompt": True}
            prompt = tokenizer.apply_chat_template(whole, tokenize=False, **options)
            settings = {"bundle": name, "system": system, "tools": tools, "thinking": thinking}
            yield settings | {"messages": messages, "prompt": prompt, "day": datetime.date.today().isoformat()}


def _replies(folder: Path) -> Iterator[Vector]:
    tagged = _CALLS["tagged"]
    said = {
        "tagged": [
            "Plain, with <think> in it.", f"<think>\nHm.\n</think>\n\nOne moment.\n{tagged}\n{tagged}",
            "<think>A</think>",
            tagged.replace("tide", "sun"), tagged.replace("port", "town"), tagged.replace("}}", "}"),
        ],
        "listed": [_CALLS["listed"], f"<tool_call>[{_CALL}, {_CALL}]"],
        "bare": [_CALLS["bare"], f"Not a call: {_CALL}"],
        "opened": ["Hm.\n</think>\n\nYes."],
    }  # fmt: skip
    for name, texts in said.items():
        dialect, tools = etkit.load(folder / name).dialect, _TOOLS if name in _CALLS else []
        before = "<turn>assistant\n" + "<think>\n" * (name == "opened")
        for text in texts:
            reader = ReplyReader(regions_of(dialect, bool(tools), is_verbatim=False), before, None, None).read(text)
            written = reader.calls(dialect, tools, is_whole=True)
            given = {"bundle": name, "tools": tools, "before": before, "said": text}
            yield given | {
                "text": reader.text,
                "thinking": reader.thinking,
                "calls": [vars(call) for region in written for call in region.calls],
                "malformed": sum(region.problem is not None for region in written),
            }


def _tiles(folder: Path) -> Iterator[Vector]:
    names = (f"{number}.rgb" for number in itertools.count())

    def saved(pixels: np.ndarray) -> Vector:
        name = next(names)
        pixels.round().astype(np.uint8).tofile(folder / name)
        return {"file": name, "width": pixels.shape[1], "height": pixels.shape[0]}

    for name, size in itertools.product(_WITH_PICTURES, [(333, 127), (41, 90), (1100, 850)]):
        picture, processor = synthetic.picture(1, *size), transformers.AutoProcessor.from_pretrained(folder / name)
        given = {"bundle": name, "picture": saved(np.array(picture)), "is_low": False}
        found = _processed(processor.image_processor, picture)
        sized = [
            saved(tile) if isinstance(tile, np.ndarray) else {"width": tile[0], "height": tile[1]} for tile in found
        ]
        yield given | {"tiles": sized}
        if name == "smolvlm":
            [whole] = _processed(processor.image_processor, picture, do_image_splitting=False)
            yield given | {"is_low": True, "tiles": [saved(np.asarray(whole))]}


def _processed(processor: Any, picture: Image.Image, **options: Any) -> list[np.ndarray | tuple[int, int]]:
    """Each tile's pixels; or its size, where the processor gives only patches."""
    output = processor([picture], do_normalize=False, do_rescale=False, return_tensors="pt", **options)
    for key in ("image_grid_thw", "spatial_shapes", "image_position_ids"):
        if key in output:
            grids = output[key].amax(1).flip(1) + 1 if key == "image_position_ids" else output[key][:, -2:]
            patch = getattr(processor, "encoder_patch_size", None) or processor.patch_size
            return [(columns * patch, rows * patch) for rows, columns in grids.tolist()]
    return [*output.pixel_values.flatten(0, -4).permute(0, 2, 3, 1).float().numpy()]


def _samples(folder: Path) -> Iterator[Vector]:
    for rate, channels in [(16000, 1), (44100, 2), (48000, 1), (8000, 1)]:
        time = np.arange(rate // 2)[:, None] / rate
        tones: list[Any] = [
            300 + 700 * np.arange(channels),
            2500,
            11000 * (rate > 22000),
        ]  # the last has to be filtered out
        sound = (
            np.asarray(sum(np.sin(2 * np.pi * tone * time) for tone in tones)) * np.sin(2 * np.pi * time) / 4
        ).astype("<f4")
        sound.tofile(folder / f"{rate}.f32")
        soxr.resample(sound.mean(1), rate, 16000).tofile(folder / f"{rate}.mono.f32")
        yield {"file": f"{rate}.f32", "rate": rate, "channels": channels, "mono": f"{rate}.mono.f32"}


def _pieces(folder: Path) -> Iterator[Vector]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tagged")
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    for text, stops in [
        ("Voilà 🙂한, 👍🏽!", []),
        ("A User, then\nUser: more", ["\nUser:"]),
        ("It ends in\nUs", ["\nUser:"]),
    ]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        spelt, whole = tokenizer.convert_ids_to_tokens(ids), tokenizer.decode(ids)
        tokens = [{"spelt": token, "bytes": [byte_of[character] for character in token]} for token in spelt]
        yield {"bundle": "tagged", "tokens": tokens, "stop_texts": stops, "text": whole.partition("\nUser:")[0]}


def write(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [*_TEMPLATES, *_WITH_PICTURES]:
            _export(name, folder, Path(scratch))
    kinds = {"prompts": _prompts, "replies": _replies, "tiles": _tiles, "samples": _samples, "pieces": _pieces}
    vectors = {kind: [*make(folder)] for kind, make in kinds.items()}
    limits = {"tile_error": TILE_ERROR, "sample_error": SAMPLE_ERROR}
    (folder / "vectors.json").write_text(json.dumps(vectors | limits, ensure_ascii=False), encoding="utf-8")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
