"""The loops of the stock apps' speech runners, on ExecuTorch's runtime and nothing of etkit's."""

import json

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - registers the kernels
from executorch.runtime import Runtime


def method(file, name):
    """From a program of its own: the methods of one share their memory here."""
    program = Runtime.get().load_program(file)
    loaded = program.load_method(name)
    return lambda *inputs, program=program: loaded.execute(inputs)[0]


def schema(bundle):
    return json.loads(method(bundle / "model.pte", "get_model_schema")())


def speech_runner(bundle, samples, start_token, limit):
    """The tokens after the start token, up to the end or the limit."""
    file = bundle / "model.pte"
    states = method(file, "encoder")(method(bundle / "preprocessor.pte", "forward")(torch.from_numpy(samples)))
    decoder, end, tokens = method(file, "text_decoder"), method(file, "get_eos_ids")(), [start_token]
    while len(tokens) <= limit and tokens[-1] != end:
        tokens.append(int(decoder(torch.tensor([tokens[-1:]]), states, torch.tensor([len(tokens) - 1])).argmax()))
    return tokens[1:]


def react_native(bundle, samples, tokens):
    """The logits after each of `tokens`."""
    states, decode = (
        method(bundle / "model.pte", "encode")(torch.from_numpy(samples)),
        method(bundle / "model.pte", "decode"),
    )
    return torch.cat(
        [decode(torch.tensor([[token]]), torch.tensor([at]), states)[0] for at, token in enumerate(tokens)]
    )
