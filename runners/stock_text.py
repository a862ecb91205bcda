"""Chat with a text bundle through ExecuTorch's TextLLMRunner, as Android and iOS apps do."""

from chat import Runner
from conversation import main
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from media import Segment
from pieces import encoder, undecoded
from prompts import Bundle


def start(bundle: Bundle) -> Runner:
    tokenizer, join = undecoded(bundle.folder / bundle.tokenizer["file"])
    runner = TextLLMRunner(str(bundle.folder / "model.pte"), tokenizer)

    def generate(segments: list[Segment], limit: int) -> list[str]:
        tokens: list[str] = []
        runner.generate(segments[0], GenerationConfig(echo=False, temperature=0, max_new_tokens=limit), tokens.append)
        return tokens

    return Runner(generate, join, encoder(tokenizer), runner.reset)


if __name__ == "__main__":
    main(__doc__, start)
