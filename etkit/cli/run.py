"""The commands that run a language model, and what they share with those of other bundles."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option
from typer.core import TyperCommand

from etkit.cli.output import note, say, say_json, write
from etkit.errors import UsageError

if TYPE_CHECKING:
    from etkit.runtime.replies import Reply
    from etkit.spec.manifest import Manifest

Bundle = Annotated[Path, Argument(help="A bundle's folder. Loading a pt2 bundle can run pickled code.")]
Images = Annotated[list[Path] | None, Option("--image", help="A picture. Repeat it for more.")]
Clips = Annotated[list[Path] | None, Option("--audio", help="A recording. Repeat it for more.")]
Videos = Annotated[list[Path] | None, Option("--video", help="A video, without its sound. Repeat it for more.")]
Detail = Annotated[Literal["high", "low"], Option(help="With low, a picture is one small tile, for a quick answer.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest reply.")]
System = Annotated[str | None, Option(help="A system message.")]
Temperature = Annotated[float | None, Option(min=0, help="Sample at this temperature.")]
TopK = Annotated[int | None, Option(min=1, help="Sample from this many tokens.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample from this share of the probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, tokens that have occurred become less likely.")]
Seed = Annotated[int | None, Option(help="Make sampling repeatable.")]

_CHAT_HELP = (
    "Type a message. /image FILE, /audio FILE, /video FILE and /text WORDS go before the next one, in their order.\n"
    "/detail low or high holds for later pictures, /reset starts again, and /quit or Ctrl-D ends."
)
_CUT_SHORT = {
    "length": "The reply reached --max-new-tokens.",
    "context": "The reply was cut short: the context is full.",
    "interrupted": "Stopped.",
}


class InOrder(TyperCommand):
    """Notes the order of its options, each time that one is given."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["order"] = [option.name for option in self.make_parser(ctx).parse_args(list(args))[2]]
        return super().parse_args(ctx, args)


def generate(
    context: Context,
    bundle: Bundle,
    prompt: Annotated[
        list[str] | None, Option(help="The user's message, after the media. Repeat it to put texts among them.")
    ] = None,
    prompt_file: Annotated[Path | None, Option(help="A file with the message.")] = None,
    image: Images = None,
    audio: Clips = None,
    video: Videos = None,
    detail: Detail = "high",
    system: System = None,
    max_new_tokens: MaxNewTokens = 256,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Print a reply to one prompt: greedy, unless a sampling option is given."""
    if prompt and prompt_file:
        raise UsageError("--prompt and --prompt-file are both given.", "Give one of them.")
    if not (prompt_file or image or audio or video or "".join(prompt or []).strip()):
        raise UsageError("The prompt is empty.", "Pass --prompt TEXT or --prompt-file FILE.")
    if raw and system:
        raise UsageError("--system needs the chat template, which --raw leaves out.", "Give one of them.")
    checked_manifest(bundle, "generate")
    model = load_bundle(bundle)
    from etkit.inputs.messages import Message

    prompter = model.prompter
    texts = [prompter.read_text(prompt_file)] if prompt_file else prompt or []
    given = {"image": image or [], "audio": audio or [], "video": video or [], "prompt": texts}
    turn = prompter.message(_in_order(given, context.meta["order"]), detail)
    if raw:
        inputs = prompter.raw("".join(texts), turn.media, detail)
    else:
        inputs = prompter.chat([Message("system", system), turn] if system else [turn])
    options = _sampling(seed, temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
    finish_reply(model.reply(inputs, None if as_json else write, max_new_tokens=max_new_tokens, **options), as_json)


def _in_order(given: dict[str, list[Any]], order: list[str]) -> list[tuple[str, Any]]:
    """A message's parts as their options were given, except that a single text goes last."""
    if len(given["prompt"]) == 1:
        order = [*(name for name in order if name != "prompt"), "prompt"]
    values = {name: iter(own) for name, own in given.items()}
    return [("text" if name == "prompt" else name, next(values[name])) for name in order if name in values]


def chat(
    bundle: Bundle,
    system: System = None,
    detail: Detail = "high",
    max_new_tokens: MaxNewTokens = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
) -> None:
    """Talk with a bundle. Ctrl-C stops a reply and keeps the conversation."""
    checked_manifest(bundle, "chat")
    model = load_bundle(bundle)
    conversation = model.chat(system)
    options = _sampling(seed, temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
    options["max_new_tokens"] = max_new_tokens
    waiting: list[Any] = []  # the parts that go before the next message
    note(_CHAT_HELP)
    while (line := _next_line()) not in (None, "/quit"):
        command, _, rest = (line or "").partition(" ")
        try:
            if command in ("/image", "/audio", "/video"):
                if not rest:
                    raise UsageError(f"{command} has no file.", f"Type {command} FILE.")
                kind = command.removeprefix("/")
                [attachment] = model.prompter.reader.read([(kind, rest.strip().strip("\"'"))], detail)
                waiting.append({"type": kind, kind: attachment})
            elif command == "/detail" and rest in ("high", "low"):
                detail = "low" if rest == "low" else "high"
            elif command == "/text":
                waiting.append(rest)
            elif line == "/reset":
                conversation, waiting = model.chat(system), []
            elif line:
                parts, waiting = [*waiting, line], []
                _end_reply(conversation.send(parts, on_text=write, detail=detail, **options))
        except UsageError as error:
            note(f"Error: {error}")
        except KeyboardInterrupt:
            note(_CUT_SHORT["interrupted"])


def _next_line() -> str | None:
    try:
        if sys.stdin.isatty():
            write("> ", sys.stderr)
        return input().removeprefix("\N{BYTE ORDER MARK}").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        note("\n/quit or Ctrl-D ends the chat.")
        return ""


def checked_manifest(bundle: Path, verb: str) -> "Manifest":
    """A wrong folder, or the wrong kind of bundle, is answered before the slow imports."""
    from etkit.spec.manifest import read_manifest
    from etkit.spec.tasks import verbs_of, wrong_verb

    manifest = read_manifest(bundle.expanduser())
    hears = any(medium.audio for medium in manifest.media)
    if verb not in verbs_of(manifest.task) and not (hears and verb == "transcribe"):
        raise wrong_verb(manifest.task, verb)
    return manifest


def load_bundle(bundle: Path) -> Any:
    from etkit.runtime.loading import load

    return load(bundle)


def _sampling(seed: int | None, **given: float | None) -> dict[str, Any]:
    import torch

    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    return given


def _end_reply(reply: "Reply") -> None:
    say()
    note_if_cut_short(reply)


def note_if_cut_short(reply: "Reply") -> None:
    if reply.finish_reason in _CUT_SHORT:
        note(_CUT_SHORT[reply.finish_reason])


def finish_reply(reply: "Reply", as_json: bool) -> None:
    if as_json:
        say_json(dataclasses.asdict(reply))
    else:
        _end_reply(reply)
    if reply.finish_reason == "interrupted":
        raise KeyboardInterrupt
