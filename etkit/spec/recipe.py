"""A recipe: the choices of one export. Whatever a model's config states is read from there instead."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, PrivateAttr, ValidationError

from etkit.errors import UsageError, suggest
from etkit.progress import notice
from etkit.shipped import shipped_folder
from etkit.spec.media import Modality
from etkit.text import read_text

MAX_CONTEXT = 1 << 20
FAMILY_KEYS = frozenset({"image_size", "image_tokens", "clip_seconds"})  # those that only some families read
LENGTH_KEYS = frozenset({"context", "chunk"})  # those that every language model reads
BackendName = Literal["xnnpack", "pt2"]
Encoders = Literal["all", "vision", "audio", "none"]
Quantize = Literal["none", "int8", "int4"]


class Rule(BaseModel):
    """The scheme of the layers whose names match a glob. The first rule that matches decides."""

    model_config = ConfigDict(extra="forbid")

    match: str
    quantize: Quantize
    group: int = Field(default=32, ge=0, multiple_of=32)  # of int4; 0 is one scale for each output channel


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    revision: str | None = None
    base: str | None = None  # for an adapter: the float model, in place of the one that its config names
    description: str = ""
    backend: BackendName = "xnnpack"
    quantize: Quantize = "int8"
    rules: list[Rule] = []
    calibration: str | None = None  # a file, or "none" for round-to-nearest
    context: int | None = Field(default=None, ge=8, le=MAX_CONTEXT)
    chunk: int = Field(default=128, ge=2, le=MAX_CONTEXT)
    encoders: Encoders = "all"
    split: bool = False
    draft: bool = True
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    stateless: bool = False
    # For encoders that take pictures of any shape: the most positions that one takes; or one height and width for all.
    image_tokens: int | None = Field(default=None, ge=16, le=16384)
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    clip_seconds: int | None = Field(
        default=None, ge=1, le=600
    )  # the longest clip, for encoders that take a clip whole

    _given: set[str] = PrivateAttr(default_factory=set)  # the keys that came as options, and not from a file

    def wants(self, modality: Modality) -> bool:
        return self.encoders in ("all", "vision" if modality == "image" else "audio")

    def without_effect(self, key: str, subject: str, why: str) -> None:
        """An option that does nothing is refused. A stored recipe has to keep opening, so there it is only named."""
        if key in self._given:
            raise UsageError(f"{subject} has no effect: {why}.", "Leave it out.")
        notice(f"{subject} in the recipe has no effect: {why}.")

    def set_aside(self, key: str, why: str) -> None:
        """`key` doesn't apply to this export."""
        default = Recipe.model_fields[key].default
        if getattr(self, key) != default:
            self.without_effect(key, f"`{key}`", why)
            setattr(self, key, default)


def shipped() -> dict[str, Path]:
    """The recipes that come with etkit, by name."""
    return {path.stem: path for path in sorted(shipped_folder("models").glob("*.toml"))}


def read(name: str | Path) -> Recipe:
    """The shipped recipe of this name, or the one in this file."""
    path = shipped().get(str(name).lower(), Path(name).expanduser())
    if not path.is_file():
        if path.suffix.lower() == ".toml":
            raise UsageError(f"There is no recipe file {name}.", "Check the path, or see `etkit recipes`.")
        raise UsageError(f"There is no recipe '{name}'.", suggest(str(name), shipped()))
    try:
        recipe = _validated(tomllib.loads(read_text(path)), f" in {name}")
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name} is not valid TOML: {error}.", "Compare it with docs/recipes.md.") from error
    for key in ("model", "base", "calibration"):  # paths in a recipe are relative to it
        if value := getattr(recipe, key):
            nearby = path.parent / Path(value).expanduser()
            setattr(recipe, key, str(nearby) if nearby.exists() else value)
    return recipe


def resolve(name: str | Path | None, **options: Any) -> Recipe:
    """A recipe with `options` laid over it. Options that are None leave it as it is."""
    stored = read(name).model_dump(exclude_unset=True) if name else {}
    given = {key: value for key, value in options.items() if value is not None}
    given |= {key: os.fspath(value) for key, value in given.items() if isinstance(value, os.PathLike)}
    if "model" in given:
        stored.pop("revision", None)  # it belongs to the recipe's own checkpoint
    recipe = _validated(stored | given, "")
    recipe._given = set(given)
    if recipe.backend == "pt2":
        if recipe.quantize != "none" and "quantize" in recipe.model_fields_set:
            recipe.without_effect("quantize", "`quantize`", "the pt2 backend doesn't quantize")
        recipe.quantize = "none"
        recipe.set_aside("draft", "a pt2 program never drafts")
        recipe.set_aside("rules", "the pt2 backend doesn't quantize")
    else:
        for key in ("dtype", "stateless"):
            recipe.set_aside(key, "it is for --backend pt2")
    if "int4" not in (recipe.quantize, *(rule.quantize for rule in recipe.rules)):
        recipe.set_aside("calibration", "only int4 is calibrated")
    for rule in recipe.rules:
        if rule.quantize != "int4" and rule.group != Rule.model_fields["group"].default:
            recipe.without_effect("rules", f"`group` in the rule for '{rule.match}'", "only int4 has groups")
    return recipe


def _validated(fields: dict[str, Any], where: str) -> Recipe:
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        problems = error.errors()
        problem = next((item for item in problems if item["type"] == "extra_forbidden"), problems[0])
        key = str(next(part for part in reversed(problem["loc"]) if isinstance(part, str)))
        if problem["type"] == "extra_forbidden":
            known = (Rule if len(problem["loc"]) > 1 else Recipe).model_fields
            raise UsageError(f"Unknown key '{key}'{where}.", suggest(key, known)) from error
        value = "" if problem["type"] == "missing" else f" {problem['input']!r}"
        raise UsageError(f"Bad value{value} for '{key}'{where}.", f"{problem['msg']}.") from error
