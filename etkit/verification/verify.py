"""`etkit verify`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etkit.capture.families import find, known_loading
from etkit.checkpoint.parts import find_parts, is_loaded_embedder, unwrapped
from etkit.errors import UsageError, require_type
from etkit.inputs.messages import Detail, Message, as_list, media_sources
from etkit.progress import stage
from etkit.quiet import no_hub_bars, quiet
from etkit.runtime.loaded import Loaded
from etkit.runtime.model import Model
from etkit.spec.manifest import Manifest, read_manifest
from etkit.spec.tasks import EMBEDDING, Task, kind_of
from etkit.text import open_text, read_text
from etkit.verification.cases import Case, standard_cases
from etkit.verification.conversations import own_cases, replies
from etkit.verification.embedding import EmbeddingVerdict, Text, check_embedder
from etkit.verification.embedding_reference import copy_of_embedder
from etkit.verification.reference import load_reference, reference_of_loaded
from etkit.verification.report import write_report
from etkit.verification.speech import check_recognizer
from etkit.verification.stock import check_stock_runner
from etkit.verification.text import score_text
from etkit.verification.verdict import Verdict, check

_STANDARD_STEPS, _OWN_STEPS, _WHOLE_REPLY, _SCORED_TOKENS = 48, 64, 256, 4096


def verify(
    bundle: str | Path,
    model: Any = None,
    *,
    base: str | Path | None = None,
    prompts: str | Sequence[str] = (),
    images: Sequence[Any] = (),
    audio: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    detail: Detail = "high",
    cases: str | Path | None = None,
    steps: int | None = None,
    text: str | Path | None = None,
    max_tokens: int | None = None,
    report: str | Path | None = None,
    stock: bool = True,
    trust_remote_code: bool = False,
) -> Verdict | EmbeddingVerdict:
    """Compare a bundle with its original: `model` (a name, a folder or a loaded model), or the one that it names.

    Your `prompts`, each with all of `images`, `audio` and `videos`, or your file of `cases` take the place of the
    standard ones. `text` is a file to score as well, up to `max_tokens`, and `report` an HTML file to write. `base` is
    an adapter's.
    """
    require_type("bundle", bundle, str | os.PathLike, "the path of a bundle's folder")
    for name, path in {"base": base, "cases": cases, "text": text, "report": report}.items():
        require_type(name, path, str | os.PathLike | None, "a path")
    for name, count in {"steps": steps, "max_tokens": max_tokens}.items():
        require_type(name, count, int | None, "a whole number")
        if count is not None and count < 1:
            raise UsageError(f"`{name}` is {count}.", "Pass 1 or more.")
    prompts, images, audio, videos = map(as_list, (prompts, images, audio, videos))
    for prompt in prompts:
        require_type("prompts", prompt, str, "a text, or a list of texts")
    if max_tokens and not text:
        raise UsageError("`max_tokens` has no effect: it limits the text to score.", "Pass --text, or leave it out.")
    folder = Path(bundle).expanduser()
    manifest = read_manifest(folder)
    if cases and (prompts or images or audio or videos):
        raise UsageError("`cases` is given together with prompts or media.", "Put those into the file of cases.")
    for file in filter(None, (text, cases)):
        read_text(file, 1)
    if report and Path(report).exists() and 'content="etkit"' not in Path(report).read_text(errors="replace")[:400]:
        raise UsageError(f"{report} exists, and is not a report that etkit wrote.", "Choose another name for --report.")

    unused: dict[str, Any] = {"images": images, "audio": audio, "steps": steps} if manifest.embedding else {}
    unused |= {"prompts": prompts, "images": images, "text": text} if manifest.speech else {}
    unused |= {"videos": videos, "cases": cases} if manifest.speech or manifest.embedding else {}
    for name in filter(unused.get, unused):
        raise UsageError(f"`{name}` has no effect: this bundle is {kind_of(manifest.task)}.", "Leave it out.")

    def make_cases(loaded: Model) -> list[Case]:
        if cases:
            return own_cases(Path(cases).expanduser(), loaded, steps or _WHOLE_REPLY)
        if not (prompts or images or audio or videos):
            return standard_cases(loaded.prompter, manifest, steps or _STANDARD_STEPS, short=False)
        media = loaded.prompter.reader.read(media_sources(images, audio, videos), detail)
        turns = [Message("user", prompt, media, detail=detail) for prompt in prompts or ["Describe this in detail."]]
        inputs = [loaded.prompter.chat([turn]) for turn in turns]
        return [Case(f"prompt {number}", own, steps or _OWN_STEPS) for number, own in enumerate(inputs, 1)]

    with quiet(), no_hub_bars():
        reference = _reference(folder, manifest, model, base, trust_remote_code)
        verdict: Verdict | EmbeddingVerdict
        if manifest.embedding:
            verdict = check_embedder(folder, reference, _own_texts(prompts, text, max_tokens or _SCORED_TOKENS))
            if stock and manifest.device and not manifest.device.tokenizer.file:
                verdict.problems += manifest.device.tokenizer.notes
        else:
            if manifest.speech:
                verdict = check_recognizer(
                    folder, reference, audio, steps or (manifest.limits.context if audio else _STANDARD_STEPS)
                )
            else:
                verdict = check(folder, reference, make_cases)
            if cases:
                tokenizer = Loaded(folder).tokenizer
                with stage("Generating the original's replies"):
                    for result in verdict.results:
                        verdict.replies[result.name] = replies(result, reference, tokenizer, manifest)
            if text:
                verdict.text = score_text(Model(folder), reference, Path(text), max_tokens or _SCORED_TOKENS)
            if stock and manifest.device:
                verdict.stock = check_stock_runner(folder, manifest)
        if report:
            write_report(Path(report), folder, verdict)
    return verdict


def _own_texts(prompts: Sequence[str], file: str | Path | None, max_tokens: int) -> list[Text]:
    """An embedder's. A file's lines are taken up to about `max_tokens`, counted in words."""
    texts = [Text(f"prompt {number}", prompt) for number, prompt in enumerate(prompts, 1)]
    if not file:
        return texts
    with open_text(file) as lines:
        for number, line in enumerate(lines, 1):
            if max_tokens <= 0:
                break
            if line.strip():
                texts.append(Text(f"line {number}", line.removesuffix("\n")))
                max_tokens -= len(line.split())
    if len(texts) == len(prompts):
        raise UsageError(f"{file} is empty.", "Write one text on each line.")
    return texts


def _reference(folder: Path, manifest: Manifest, model: Any, base: Any, trust_remote_code: bool) -> Any:
    source = manifest.source
    if not isinstance(model, str | os.PathLike | None):
        if base:
            raise UsageError("`base` has no effect: the model is loaded already.", "Leave it out.")
        if is_loaded_embedder(model):
            _require_kind(manifest, EMBEDDING)
            return copy_of_embedder(model)
        loaded = unwrapped(model)
        _require_kind(manifest, find(loaded.config.model_type).task)
        return reference_of_loaded(loaded)
    name = os.fspath(model) if model else _whereabouts(folder, source.model, source.revision)
    if name is None:
        raise UsageError(
            f"This bundle was exported from a local model named {source.model}.",
            "Say where it is, with --model FOLDER.",
        )
    given_base = base and os.fspath(base)
    base = given_base or (source.base and _whereabouts(folder, source.base, source.base_revision))
    parts = find_parts(
        name,
        functools.partial(known_loading, encoders="all" if manifest.media else "none"),
        revision=source.revision if name == source.model else None,
        base=base,
        base_revision=source.base_revision if base == source.base else None,
        trust_remote_code=trust_remote_code,
    )
    if given_base and not parts.adapter:
        raise UsageError(f"`base` has no effect: {parts.named.name} is not an adapter.", "Leave it out.")
    if source.base and parts.base and not base and parts.base.name != source.base:
        raise UsageError(
            f"This bundle's adapter was merged into a local model named {source.base}.",
            "Say where it is, with --base FOLDER.",
        )
    _require_kind(manifest, parts.loading.task)
    return load_reference(parts, manifest.vocab_size)


def _require_kind(manifest: Manifest, task: Task) -> None:
    if task != manifest.task:
        raise UsageError(
            f"The original is {kind_of(task)}, and the bundle {kind_of(manifest.task)}.",
            "Pass the model that the bundle was exported from.",
        )


def _whereabouts(bundle: Path, name: str, revision: str | None) -> str | None:
    """A bundle records no path. A checkpoint that isn't the hub's may be here, or beside the bundle."""
    if revision:
        return name
    places = [root / Path(name).name for root in (Path(), bundle.parent)]
    return next((str(place) for place in places if place.is_dir() and place.resolve() != bundle.resolve()), None)
