"""The tokenizer config that React Native ExecuTorch's chat reads, with a template made of the prompt's pieces.

The checkpoint's own template won't do. That library gives it no BOS, no EOS and no switch for thinking, and feeds the
model only what each rendering adds to the one before.
"""

import json
import re
from pathlib import Path
from typing import Any, Literal

import torch

from etkit.pte.native import load_method, load_program
from etkit.spec.device import Device, Picture, PromptPieces, ReactNative, Turns
from etkit.spec.manifest import Manifest
from etkit.spec.media import Medium
from etkit.spec.tasks import GENERATION

CONFIG_FILE = "react_native_config.json"
_THINKING_FILE = "react_native_thinking_{}.json"
# Unicode's noncharacters, which no text has. The template puts the model's own text in their place.
_PICTURE_START, _PICTURE_END = "\ufdd0", "\ufdd1"
_NO_EOS = "\ufdd2"  # the library refuses a config without one
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def write_configs(folder: Path, manifest: Manifest, device: Device) -> ReactNative | None:
    """None for a bundle that is no language model, or that an app can't prompt."""
    prompt = device.prompt
    if manifest.task != GENERATION or device.tokenizer.file is None or "first" not in prompt["turns"]:
        return None
    medium = _one_tile_medium(manifest, prompt["turns"])
    picture = _picture(folder, medium) if medium else None

    def write(name: str, turns: Turns) -> str:
        stops = [stop for stop in [*manifest.stop_tokens.values(), *manifest.stop_texts] if stop]
        template = chat_template(prompt, turns, stops, medium if picture else None)
        config = {"chat_template": template, "eos_token": _eos_token(manifest, turns)}
        (folder / name).write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return name

    spelling = _spelling(folder / device.tokenizer.file)
    result = ReactNative(config=write(CONFIG_FILE, prompt["turns"]), spelling=spelling, picture=picture)
    if thinking := prompt.get("thinking"):
        for choice, forms in {"on": thinking.get("on"), "off": thinking.get("off")}.items():
            if forms is not None:
                name = write(_THINKING_FILE.format(choice), prompt["turns"] | forms) if forms else CONFIG_FILE
                result.thinking[choice] = name
    return result


def chat_template(prompt: PromptPieces, turns: Turns, stops: list[str], medium: Medium | None = None) -> str:
    """The facts as Jinja's variables, and then a program that is the same for every model."""
    thinking = prompt.get("thinking")
    keeps_thinking = bool(thinking and thinking["is_kept"])
    latest_only = "" if keeps_thinking else turns.get("reply", {}).get("latest_only", "")
    names = [name for name, pieces in turns.items() if "before_text" in pieces and "before_media" not in pieces]
    forms = {name: _form(turns, name, latest_only, prompt["special_tokens"]) for name in names}
    if results := turns.get("results"):
        forms["results"] = results | _endings(results["after_results"], latest_only, prompt["special_tokens"])
    facts = {
        "forms": forms,
        "stops": stops,
        "dates": {marker: date["strftime"] for marker, date in prompt["dates"].items()},
        "dropped_thinking": thinking["markers"] if thinking and not keeps_thinking else None,
        "tooling": prompt.get("tools"),
        "picture": _picture_pieces(turns, medium) if medium else None,
    }
    variables = "".join(f"{{%- set {name} = {_literal(value)} -%}}\n" for name, value in facts.items())
    return variables + Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")


def _form(turns: Turns, name: str, latest_only: str, special: list[str]) -> dict[str, str]:
    pieces = turns[name]
    form = pieces | _endings(pieces["after_text"], latest_only, special)
    if with_media := turns.get(_with_media(name)):
        form["before_media"] = with_media["before_media"]
    return form | {"system_end": _up_to_special(pieces["before_text"], special)}


def _endings(after: str, latest_only: str, special: list[str]) -> dict[str, str]:
    """What follows a message: before the coming reply, before an earlier reply, and where a rendering ends with it."""
    earlier = after.removesuffix(latest_only)
    return {"latest": after, "earlier": earlier, "end": _up_to_special(earlier, special)}


def _up_to_special(piece: str, special: list[str]) -> str:
    """What a rendering adds is tokenized alone. Before a special token, the cut changes no ids."""
    return piece[: min((piece.index(token) for token in special if token in piece), default=0)]


def _with_media(name: str) -> str:
    return f"{name}_and_media" if "_with_" in name else f"{name}_with_media"


def _eos_token(manifest: Manifest, turns: Turns) -> str:
    """The library hides only one token from replies, so this is the one that ends a turn."""
    tokens = [token for token in manifest.stop_tokens.values() if token]
    after_reply = turns.get("later", {}).get("before_text", "")
    ending = sorted((token for token in tokens if token in after_reply), key=after_reply.index)
    return [*ending, *tokens, _NO_EOS][0]


def _spelling(tokenizer: Path) -> Literal["byte_level", "pieces"] | None:
    if tokenizer.name.endswith("tekken.json"):
        return None
    return "byte_level" if "ByteLevel" in json.dumps(json.loads(tokenizer.read_bytes())["decoder"]) else "pieces"


def _one_tile_medium(manifest: Manifest, turns: Turns) -> Medium | None:
    """The encoder of pictures, if the library's stretch or crop to one size gives a tile of it."""
    medium = manifest.media[0] if manifest.media else None
    if medium is None or medium.preparation is None or medium.cell or "first_with_media" not in turns:
        return None
    rule = medium.preparation
    if rule["rule"] == "crop" and {rule["shortest_edge"]} != set(medium.unit_shape[2:]):
        return None
    # The template has one text for these, with a picture or without.
    for name, pieces in turns.items():
        with_media = turns.get(_with_media(name)) or pieces
        if any(with_media.get(key) != pieces.get(key) for key in ("before_system", "before_tools", "after_text")):
            return None
    return medium


def _picture(folder: Path, medium: Medium) -> Picture | None:
    """The library can't run the preprocessor, and scales each channel instead. None if that gives other floats."""
    preprocess = load_method(load_program(folder / str(medium.preprocessor)), "forward")
    shape = (*medium.unit_shape[2:], 3)

    def floats(pixels: torch.Tensor) -> torch.Tensor:  # [height, width, 3] to the same
        return preprocess.call([pixels.to(torch.uint8)])[0][0].permute(1, 2, 0).double()

    beta = floats(torch.zeros(shape))[0, 0]
    alpha = (floats(torch.full(shape, 255))[0, 0] - beta) / 255
    noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    if not torch.allclose(floats(noise), noise * alpha + beta, atol=1e-4):
        return None
    return Picture(start=_PICTURE_START, end=_PICTURE_END, alpha=alpha.tolist(), beta=beta.tolist())


def _picture_pieces(turns: Turns, medium: Medium) -> dict[str, str]:
    pieces, plain = turns["first_with_media"], turns["first"]["before_text"]
    shared = max(length for length in range(len(plain) + 1) if pieces["before_media"].startswith(plain[:length]))
    return {
        "start": _PICTURE_START,
        "end": _PICTURE_END,
        "before_tile": medium.before_one_unit,
        "after_text": pieces["before_media"][shared:],
        "between": pieces["between_media"],
        "closing": pieces["before_text"],
    }


def _literal(value: Any) -> str:
    """A Jinja expression for a value of JSON. No text of the checkpoint's becomes code."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(part)}" for key, part in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if not isinstance(value, str):
        return "none" if value is None else json.dumps(value)
    # JavaScript's Jinja rewrites some tags before it parses, even inside a string. So none may look like one.
    parts = [f'"{part}"' for part in re.split(r"(?<=\{)(?=[%#-])", value.translate(_ESCAPES))]
    return parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"
