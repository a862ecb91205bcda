"""`etkit verify`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from etkit.bundle.manifest import Manifest, read_manifest
from etkit.checkpoint.model import from_loaded, open_checkpoint
from etkit.errors import UsageError
from etkit.quiet import no_hub_bars, quiet
from etkit.runtime.model import Model
from etkit.runtime.prompts import Message
from etkit.text import read_text
from etkit.verification.cases import Case, standard_cases
from etkit.verification.report import write_report
from etkit.verification.stock import check_stock_runner
from etkit.verification.text import score_text
from etkit.verification.verdict import Verdict, check


def verify(
    bundle: str | Path,
    model: Any = None,
    *,
    prompts: Sequence[str] = (),
    images: Sequence[Any] = (),
    audio: Sequence[Any] = (),
    steps: int = 64,
    text: str | Path | None = None,
    max_tokens: int = 4096,
    report: str | Path | None = None,
    stock: bool = True,
    trust_remote_code: bool = False,
) -> Verdict:
    """Compare a bundle with its original: `model` (a name, a folder or a loaded model), or the one that it names.

    Your `prompts`, each with all of `images` and `audio`, take the place of the standard cases. `text` is a file
    to score as well, up to `max_tokens`, and `report` an HTML file to write.
    """
    folder = Path(bundle).expanduser()
    manifest = read_manifest(folder)
    if text:
        read_text(text, 1)
    if report and Path(report).exists() and 'content="etkit"' not in Path(report).read_text(errors="replace")[:400]:
        raise UsageError(f"{report} exists, and is not a report that etkit wrote.", "Choose another name for --report.")

    def make_cases(loaded: Model) -> list[Case]:
        if not (prompts or len(images) or len(audio)):
            return standard_cases(loaded.prompter, manifest, short=False)
        media = loaded.prompter.read(images, audio)
        turns = [Message("user", prompt, media) for prompt in prompts or ["Describe this in detail."]]
        return [Case(f"prompt {number}", loaded.prompter.chat([turn]), steps) for number, turn in enumerate(turns, 1)]

    with quiet(), no_hub_bars():
        reference = _reference(folder, manifest, model, trust_remote_code)
        verdict = check(folder, reference, make_cases)
        if text:
            verdict.text = score_text(Model(folder), reference, Path(text), max_tokens)
        if stock and manifest.device:
            verdict.stock = check_stock_runner(folder, manifest)
        if report:
            write_report(Path(report), folder, verdict)
    return verdict


def _reference(folder: Path, manifest: Manifest, model: Any, trust_remote_code: bool) -> Any:
    source = manifest.source
    if model is not None and not isinstance(model, str | Path):
        return from_loaded(model, (), torch.float32).model
    if model is None and source.revision is None:
        # A bundle records no path. Its folder may be here, or beside the bundle.
        places = [root / Path(source.model).name for root in (Path(), folder.parent)]
        model = next((place for place in places if place.is_dir() and place.resolve() != folder.resolve()), None)
        if model is None:
            raise UsageError(
                f"This bundle was exported from a local model named {source.model}.",
                "Say where it is, with --model FOLDER.",
            )
    name = str(model or source.model)
    return open_checkpoint(
        name, source.revision if name == source.model else None, torch.float32, trust_remote_code
    ).model
