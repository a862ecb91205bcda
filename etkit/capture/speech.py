"""A speech recognizer's methods: its encoder and decoder, in the forms that etkit and the stock apps call."""

from collections.abc import Callable

import torch
from torch import Tensor

from etkit.capture import rope
from etkit.capture.families.base import Recognizer
from etkit.capture.logmel import SAMPLES
from etkit.capture.methods import IDS, POSITIONS, Methods, covering, traceable
from etkit.capture.step import Step
from etkit.graph.dims import LENGTH
from etkit.graph.holding import hold_from_first_call
from etkit.graph.ir import Graph, TensorType
from etkit.graph.trace import trace
from etkit.spec.speech import DECODER, ENCODER, SAMPLE_ENCODER, STEERED_DECODER, TRANSLATING, Speech
from etkit.spec.tasks import Limits

_TOKEN, _POSITION = TensorType((1, 1), torch.int64), TensorType((1,), torch.int64)
_BARRED, _FORCED = -1e4, 3e4  # added to a logit
_FREE = -1  # in a prompt: the model chooses


def trace_recognizer(family: Recognizer, for_apps: bool) -> Methods:
    speech, model, context = family.speech(), family.model, family.trained_context()
    lengths = {LENGTH: range(1, speech.window + 1)}

    def encode(features: Tensor) -> Tensor:
        return family.encode(features.to(model.dtype))

    with traceable(family):
        encoder = trace(encode, [TensorType(speech.features_shape, torch.float32)], {}, model)
        encoded = encoder.outputs[0].type
        decoder = trace(_decoding(family, 1), [_TOKEN, _POSITION, encoded], {}, model)
        hold_from_first_call(decoder, decoder.inputs[2], decoder.inputs[1])
        limits = Limits(context=context, stock_context=context, max_input_length=1)
        methods = Methods({DECODER: decoder}, {ENCODER: encoder}, {}, limits, speech=speech)
        if for_apps:
            methods.preprocessors["audio"] = trace(family.features, [SAMPLES], lengths, model)
            methods.encoders[SAMPLE_ENCODER] = trace(lambda x: encode(family.features(x)), [SAMPLES], lengths, model)
            steered = trace(_steered(family, speech), [_TOKEN, encoded, _POSITION], {}, model)
            hold_from_first_call(steered, steered.inputs[1], steered.inputs[2])
            methods.decoder[STEERED_DECODER] = steered
    return methods


def trace_for_all_positions(family: Recognizer, encoded: TensorType, length: int) -> Graph:
    """The decoder over a whole transcript in one call."""
    with traceable(family):
        return trace(_decoding(family, length), [IDS, POSITIONS, encoded], {LENGTH: range(1, length + 1)}, family.model)


def _step(family: Recognizer, position: Tensor, length: int) -> Step:
    context = family.trained_context()
    return Step(rope.checked_positions(position, context, None), context, length, has_cross_attention=True)


def _decoding(family: Recognizer, length: int) -> Callable[..., Tensor]:
    def decode(input_ids: Tensor, position: Tensor, encoded: Tensor) -> Tensor:
        step = _step(family, position, length)
        with step.active():
            return covering(family.decode(step, input_ids, encoded=encoded), len(family.processor.tokenizer))

    return decode


def _steered(family: Recognizer, speech: Speech) -> Callable[..., Tensor]:
    """ExecuTorch's runner passes one start token and takes the largest logit, so the prompt is forced in the graph.

    The start token chooses among the prompts. One that means nothing gets the first.
    """
    starts, prompts = zip(*_prompts(speech).items(), strict=True)
    table, vocab_size = torch.tensor(prompts, dtype=torch.float32), family.model.config.vocab_size
    biases = _biases(speech, table.shape[1], vocab_size)
    table = torch.nn.functional.pad(table, (0, len(biases) - table.shape[1]), value=_FREE)

    def decode(token: Tensor, encoded: Tensor, position: Tensor) -> Tensor:
        step, is_first = _step(family, position, 1), position == 0
        with step.active():
            logits = family.decode(step, torch.where(is_first, speech.start_token, token), encoded=encoded)
        chosen = table.index_select(0, (token == torch.tensor(starts)).long().argmax(1))
        prompt = torch.where(is_first, chosen, step.recall("prompt", tuple(chosen.shape), chosen.dtype))
        step.keep("prompt", prompt)
        stage = position.clamp(max=len(biases) - 1)
        distance = (torch.arange(vocab_size, dtype=torch.float32) - prompt.index_select(1, stage)).abs()
        logits = logits + biases.index_select(0, stage) + (distance * -_FORCED + _FORCED).relu()
        return covering(logits, len(family.processor.tokenizer))

    return decode


def _prompts(speech: Speech) -> dict[int, list[int]]:
    """For each start token, the tokens that have to follow it."""
    end = speech.no_timestamps_token
    if not speech.languages:
        return {speech.start_token: [end]}
    language = speech.languages[speech.language] if speech.language else _FREE
    prompts = {speech.start_token: [language, speech.tasks[speech.task], end]}
    prompts |= {token: [language, token, end] for token in speech.tasks.values()}
    for token in speech.languages.values():
        prompts[token] = [token, speech.tasks[speech.task], end]
        prompts[token + TRANSLATING] = [token, speech.tasks["translate"], end]
    return prompts


def _biases(speech: Speech, forced: int, vocab_size: int) -> Tensor:
    """A row for each token of the prompt, one for the first word, and one for all later words."""
    biases = torch.zeros(forced + 2, vocab_size)
    biases[0] = _BARRED
    biases[0, list(speech.languages.values())] = 0
    biases[forced:, speech.suppressed] = _BARRED
    biases[forced, speech.suppressed_first] = _BARRED
    return biases
