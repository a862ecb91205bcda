"""What every runner here shares: its options, and a line of JSON for each reply."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib  # noqa: F401 - before the kernels that register with it

# isort: split
from chat import Chat, Runner
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - the llama:: kernels
from prompts import Bundle, Settings


class _Turns(argparse.Action):
    """Parts gather until --say ends the turn. Each --result belongs to the turn before it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if option == "--say":
            namespace.turns.append(([*namespace.waiting, ("text", value)], []))
            namespace.waiting = []
        elif option != "--result":
            namespace.waiting.append((str(option).removeprefix("--"), value))
        elif namespace.turns:
            namespace.turns[-1][1].append(value)
        else:
            parser.error("--result goes after the --say whose calls it answers")


def _tools(file: str) -> list[dict[str, Any]]:
    try:
        tools = json.loads(Path(file).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{file} can't be read as JSON in UTF-8: {error}") from error
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    is_list = tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    if not (is_list and all("name" in tool.get("function", tool) for tool in tools)):
        raise argparse.ArgumentTypeError(f"{file} is not a list of tools' schemas, each with a name")
    return tools


def _options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--system")
    parser.add_argument("--tools", type=_tools, default=[], metavar="FILE", help="a JSON list of schemas")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--detail", choices=["high", "low"], default="high", help="with low, a picture is one tile")
    parser.add_argument("--image", "--audio", "--video", action=_Turns, metavar="FILE", help="media for the next --say")
    parser.add_argument("--text", action=_Turns, help="a text among them")
    parser.add_argument("--say", action=_Turns, required=True, metavar="TEXT", help="a turn; repeat it for more")
    parser.add_argument("--result", action=_Turns, metavar="TEXT", help="for the next call that the last --say led to")
    return parser.parse_args(namespace=argparse.Namespace(turns=[], waiting=[]))


def main(description: str | None, start: Callable[[Bundle], Runner]) -> None:
    args, output = _options(description), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the stock runners print as they go
    torch.set_num_threads(1)  # torch's threads would fight the runtime's
    bundle = Bundle(args.bundle, Settings(args.system, args.tools, args.thinking, args.detail == "low"))
    chat = Chat(bundle, start(bundle))
    try:
        for turn, results in args.turns:
            print(json.dumps(chat.send(turn, args.max_new_tokens)), file=output, flush=True)
            while results:
                if not 0 < (calls := chat.waiting_calls) <= len(results):
                    sys.exit(f"The model's calls: {calls}. Results for them: {len(results)}.\nGive one for each.")
                print(json.dumps(chat.send_results(results[:calls], args.max_new_tokens)), file=output, flush=True)
                del results[:calls]
    except (OSError, ValueError) as error:
        sys.exit(f"Can't read the turn's media: {error}")
    except RuntimeError as error:
        sys.exit(f"The turn doesn't fit the context of {bundle.facts['limits']['stock_context']} positions: {error}")
