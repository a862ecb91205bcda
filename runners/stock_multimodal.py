"""Chat about pictures or audio through ExecuTorch's MultimodalRunner, as Android and iOS apps do."""

import sys
from typing import Any

from chat import Runner
from conversation import main
from executorch.extension.llm import runner as stock
from media import Segment
from pieces import encoder, undecoded
from prompts import Bundle


def as_input(segment: Segment) -> Any:
    if isinstance(segment, str):
        return stock.make_text_input(segment)
    return stock.make_image_input(segment) if segment.dim() == 4 else stock.make_audio_input(segment)


def start(bundle: Bundle) -> Runner:
    if len(set(bundle.facts["methods"].values())) > 1:
        sys.exit("The stock runner wants the encoders in model.pte, and this bundle is split.\nUse bare_loop.py.")
    tokenizer, join = undecoded(bundle.folder / bundle.tokenizer["file"])
    runner = stock.MultimodalRunner(str(bundle.folder / "model.pte"), tokenizer)

    def generate(segments: list[Segment], limit: int) -> list[str]:
        tokens: list[str] = []
        config = stock.GenerationConfig(echo=False, temperature=0, max_new_tokens=limit)
        runner.generate([as_input(segment) for segment in segments], config, tokens.append)
        return tokens

    return Runner(generate, join, encoder(tokenizer), runner.reset)


if __name__ == "__main__":
    main(__doc__, start)
