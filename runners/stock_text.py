"""Chat with a text bundle through ExecuTorch's TextLLMRunner, as Android and iOS apps do."""

from collections.abc import Callable

from conversation import Bundle, Generate, main
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from media import Segment
from pieces import undecoded


def start(bundle: Bundle) -> tuple[Generate, Callable[[list[str]], str]]:
    tokenizer, join = undecoded(bundle.folder / bundle.tokenizer["file"])
    runner = TextLLMRunner(str(bundle.folder / "model.pte"), tokenizer)

    def generate(segments: list[Segment], limit: int) -> list[str]:
        tokens: list[str] = []
        runner.generate(segments[0], GenerationConfig(echo=False, temperature=0, max_new_tokens=limit), tokens.append)
        return tokens

    return generate, join


if __name__ == "__main__":
    main(__doc__, start)
