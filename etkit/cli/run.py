"""The commands that run a language model, and what they share with those of other bundles."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option
from typer.core import TyperCommand

from etkit.cli.output import note, say_json, write
from etkit.cli.replies import Streams, describe_call, end_reply
from etkit.errors import EtkitError, UsageError
from etkit.text import read_json

if TYPE_CHECKING:
    from etkit.runtime.replies import Reply
    from etkit.spec.manifest import Manifest

Bundle = Annotated[Path, Argument(help="A bundle's folder. Loading a pt2 bundle can run pickled code.")]
Images = Annotated[list[Path] | None, Option("--image", help="A picture. Repeat it for more.")]
Clips = Annotated[list[Path] | None, Option("--audio", help="A recording. Repeat it for more.")]
Videos = Annotated[list[Path] | None, Option("--video", help="A video, without its sound. Repeat it for more.")]
Detail = Annotated[Literal["high", "low"], Option(help="With low, a picture is one small tile, for a quick answer.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
MaxNewTokens = Annotated[
    int | None, Option(min=1, help="The longest reply. [default: 256; 512 in chat; 2,048 with thinking or a schema]")
]
System = Annotated[str | None, Option(help="A system message.")]
Temperature = Annotated[float | None, Option(min=0, help="Sample at this temperature.")]
TopK = Annotated[int | None, Option(min=1, help="Sample from this many tokens.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample from this share of the probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, tokens that have occurred become less likely.")]
Seed = Annotated[int | None, Option(help="Make sampling repeatable.")]

Tools = Annotated[Path | None, Option(help="A JSON file with a list of tools' schemas. etkit runs none of them.")]
Thinking = Annotated[
    bool | None, Option("--thinking/--no-thinking", help="Thinking goes to stderr. [default: as the model's template]")
]
Schema = Annotated[Path | None, Option(help="A file with a JSON schema, which the reply then fits.")]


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
    tools: Tools = None,
    result: Annotated[
        list[str] | None, Option(help="A tool's result, for the model's next call. Repeat it for more.")
    ] = None,
    thinking: Thinking = None,
    schema: Schema = None,
    max_new_tokens: MaxNewTokens = None,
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
    templated = {"system": system or None, "tools": tools, "thinking": thinking, "schema": schema}
    for name in (name for name, value in templated.items() if raw and value is not None):
        raise UsageError(f"--{name} needs the chat template, which --raw leaves out.", "Give one of them.")
    if result and not tools:
        raise UsageError("--result answers a call, and there are no tools.", "Pass --tools FILE.")
    checked_manifest(bundle, "generate")
    tool_list, options = read_tools(tools), read_schema(schema)
    model = load_bundle(bundle)
    prompter = model.prompter
    texts = [prompter.read_text(prompt_file)] if prompt_file else prompt or []
    given = {"image": image or [], "audio": audio or [], "video": video or [], "prompt": texts}
    sources = _in_order(given, context.meta["order"])
    options |= sampling(seed, temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
    options["max_new_tokens"] = max_new_tokens
    if raw:
        del options["schema"]
        inputs = prompter.raw("".join(texts), prompter.message(sources, detail).media, detail)
        finish_reply(model.reply(inputs, None if as_json else write, **options), as_json)
        return
    conversation, results = model.chat(system, tool_list, thinking), result or []
    send = functools.partial(conversation.send, [{"type": kind, kind: value} for kind, value in sources], detail=detail)
    while results:
        calls = send(**options | {"schema": None}).tool_calls
        if not 0 < len(calls) <= len(results):
            cause = f"The model's calls: {len(calls)}. Results for them: {len(results)}."
            raise EtkitError(cause, "Give one --result for each call. Without any, the calls are printed.")
        for call in calls:
            note(describe_call(call))
        send, results = functools.partial(conversation.send_tool_results, results[: len(calls)]), results[len(calls) :]
    finish_reply(send(**options, **Streams().callbacks(as_json)), as_json)


def _in_order(given: dict[str, list[Any]], order: list[str]) -> list[tuple[str, Any]]:
    """A message's parts as their options were given, except that a single text goes last."""
    if len(given["prompt"]) == 1:
        order = [*(name for name in order if name != "prompt"), "prompt"]
    values = {name: iter(own) for name, own in given.items()}
    return [("text" if name == "prompt" else name, next(values[name])) for name in order if name in values]


def checked_manifest(bundle: Path, verb: str) -> "Manifest":
    """A wrong folder, or the wrong kind of bundle, is answered before the slow imports."""
    from etkit.spec.manifest import read_manifest
    from etkit.spec.tasks import verbs_of, wrong_verb

    manifest = read_manifest(bundle.expanduser())
    hears = any(medium.audio for medium in manifest.media)
    if verb not in verbs_of(manifest.task) and not (hears and verb == "transcribe"):
        raise wrong_verb(manifest.task, verb)
    return manifest


def read_tools(file: Path | None) -> list[Any] | None:
    """A list; or one tool, or a request's object with `tools` in it."""
    if file is None:
        return None
    tools = read_json(file)
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if not (tools and isinstance(tools, list)):
        raise UsageError(f"{file} has no tools.", "Write a JSON list of their schemas.")
    return tools


def read_schema(file: Path | None) -> dict[str, Any]:
    """As an option of `send`."""
    schema = file and read_json(file)
    if isinstance(schema, list):
        raise UsageError(f"{file} is a list, and a schema is an object.", "If it has tools, pass it as --tools.")
    return {"schema": schema}


def load_bundle(bundle: Path) -> Any:
    from etkit.runtime.loading import load

    return load(bundle)


def sampling(seed: int | None, **given: float | None) -> dict[str, Any]:
    import torch

    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    return given


def finish_reply(reply: "Reply", as_json: bool) -> None:
    if as_json:
        say_json(dataclasses.asdict(reply))
    else:
        end_reply(reply)
    if reply.finish_reason == "interrupted":
        raise KeyboardInterrupt
