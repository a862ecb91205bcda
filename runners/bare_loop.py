"""Chat with any .pte bundle on executorch.runtime alone: embed, prefill, then decode greedily."""

import torch
from chat import Runner
from conversation import main
from media import Segment, load_method
from pieces import encoder, load_tokenizer, undecoded
from prompts import Bundle


def start(bundle: Bundle) -> Runner:
    facts = bundle.facts
    path, join = undecoded(bundle.folder / bundle.tokenizer["file"])
    tokenizer, position = load_tokenizer(path), 0

    def reset() -> None:
        nonlocal position
        position = 0

    def call(name: str, *inputs: torch.Tensor) -> torch.Tensor:
        return load_method(bundle.folder / facts["methods"][name], name).execute(inputs)[0]

    def decode(inputs: torch.Tensor) -> int:
        """Feed ids [1, S] or embeddings [1, S, width], and return the next token."""
        nonlocal position
        if facts["media"] and inputs.dim() == 2:
            inputs = call("token_embedding", inputs)
        positions = torch.arange(position, position + inputs.shape[1])
        logits = call("text_decoder" if facts["media"] else "forward", inputs, positions)
        position += len(positions)
        return int(logits.argmax())

    def generate(segments: list[Segment], limit: int) -> list[str]:
        for segment in segments:
            if isinstance(segment, str):
                for chunk in torch.tensor(tokenizer.encode(segment, 0, 0)).split(facts["limits"]["max_input_length"]):
                    token = decode(chunk[None])
            else:
                token = decode(call("vision_encoder" if segment.dim() == 4 else "audio_encoder", segment))
        reply = [token]
        while len(reply) < limit and str(reply[-1]) not in facts["stop_tokens"]:
            reply.append(decode(torch.tensor([reply[-1:]])))
        return [facts["stop_tokens"].get(str(token)) or tokenizer.decode(token) for token in reply]

    return Runner(generate, join, encoder(path), reset)


if __name__ == "__main__":
    main(__doc__, start)
