"""`etkit transcribe`."""

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from etkit.cli.files import Force, new_file
from etkit.cli.output import json_text, note, write
from etkit.cli.replies import note_if_cut_short
from etkit.cli.run import AsJson, Bundle, checked_manifest, finish_reply, load_bundle
from etkit.errors import UsageError

if TYPE_CHECKING:
    from etkit.runtime.replies import Transcript

Format = Literal["text", "json", "srt", "vtt"]
_BY_SUFFIX: dict[str, Format] = {".json": "json", ".srt": "srt", ".vtt": "vtt"}


def transcribe(
    bundle: Bundle,
    file: Annotated[Path, Argument(help="WAV, FLAC, MP3, OGG or M4A.")],
    language: Annotated[str | None, Option(help="A code such as en. [default: the model detects it]")] = None,
    translate: Annotated[bool, Option("--translate", help="Translate into English.")] = False,
    form: Annotated[Format | None, Option("--format", help="[default: by the name of --output, or text]")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A file to write. [default: stdout]")] = None,
    force: Force = False,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="[default: no limit but a language model's context]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the words of a recording, or write its subtitles."""
    from etkit import progress

    if as_json and form not in (None, "json"):
        raise UsageError(f"--json and --format {form} are both given.", "Give one of them.")
    named = _BY_SUFFIX.get(output.suffix.lower() if output else "")
    form = "json" if as_json else form or named or "text"
    if named not in (None, form):
        raise UsageError(f"The format is {form}, and the name {output} says {named}.", "Change one of them.")
    manifest = checked_manifest(bundle, "transcribe")
    if form in ("srt", "vtt") and not manifest.speech:
        raise UsageError(
            "This bundle is a language model, and tells no times.", "Make subtitles with the recipe whisper."
        )
    options = {"task": "translate" if translate else None} | (
        {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    )
    if form == "text" and not (output or manifest.speech):  # a language model is slow enough to read along with
        finish_reply(load_bundle(bundle).transcribe(file, language, write, **options), False)
        return
    with new_file(output, force, file) if output else contextlib.nullcontext() as target:
        with progress.shown():
            reply = load_bundle(bundle).transcribe(file, language, **options)
        if target and reply.finish_reason != "interrupted":
            target.write(_formatted(reply, form).encode())
        else:  # a part doesn't take the whole's name
            write(_formatted(reply, form))
        if form != "json":
            note_if_cut_short(reply)
            if not reply.text:
                note("No speech was found.")
        if reply.finish_reason == "interrupted":
            raise KeyboardInterrupt


def _formatted(reply: "Transcript", form: Format) -> str:
    from etkit.runtime.subtitles import subtitles

    if form == "json":
        return json_text(dataclasses.asdict(reply)) + "\n"
    return reply.text + "\n" if form == "text" else subtitles(reply.segments, form)
