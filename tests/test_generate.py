"""The Python runner's generate(), and its streaming."""

import pytest
import torch
import transformers
from conftest import CHUNK, CONTEXT
from helpers import assert_same_generation, media_inputs, python, token_ids
from hypothesis import given, settings, strategies
from standin_processors import make_tokenizer

import etkit
from etkit.runtime.streaming import TextStream

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def model(bundle):
    return etkit.load(bundle("llama3"))


def test_every_length_up_to_two_chunks(model, original):
    """The graph is not fixed to the length that was traced, and gives one position's logits."""
    ids = token_ids(2 * CHUNK + 1)
    expected = original("llama3")(ids).logits[0]
    for length in range(1, ids.shape[1] + 1):
        out = model.generate(ids[:, :length], max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        assert (out.logits[0] - expected[length - 1]).abs().max() < 1e-3 * expected.std()
    assert model.programs["forward"](ids[:, :CHUNK], torch.arange(CHUNK)).shape == (1, 1, 704)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "temperature": 0.8},
        {"do_sample": True, "min_p": 0.1, "no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(300)), "bad_words_ids": [[400]]},
        {"max_new_tokens": None, "min_new_tokens": None},
        {"max_new_tokens": None, "min_new_tokens": None, "max_length": 15},
        {"generation_config": transformers.GenerationConfig(repetition_penalty=2.0)},
    ],
)
def test_options_act_as_in_transformers(options, model, original):
    assert_same_generation(model, original("llama3"), {"input_ids": token_ids(9)}, **options)


def test_every_stop_token_and_stop_string_stops(model):
    ids = token_ids(9)
    reply = model.generate(ids, max_new_tokens=8)[0, 9:].tolist()
    stop = reply.index(reply[3])
    assert model.generate(ids, max_new_tokens=8, eos_token_id=[2, reply[3]])[0, 9:].tolist() == reply[: stop + 1]
    stopped = model.generate(
        ids, max_new_tokens=8, stop_strings=[model.tokenizer.decode(reply[:2])], tokenizer=model.tokenizer
    )
    assert stopped[0, 9:].tolist() == reply[:2]


def test_custom_criteria_act_as_in_transformers(model, original):
    prompt = {"input_ids": token_ids(9)}
    first, second, third = model.generate(**prompt, max_new_tokens=3)[0, 9:].tolist()
    for criterion, options, length in [
        (transformers.MaxLengthCriteria(20), {"max_new_tokens": 4}, 20),
        (transformers.EosTokenCriteria(third), {"eos_token_id": first}, 12),
    ]:
        options |= {"stopping_criteria": transformers.StoppingCriteriaList([criterion]), "min_new_tokens": None}
        assert assert_same_generation(model, original("llama3"), prompt, **options).shape[1] == length

    def calls_of(generator):
        seen = []

        def watch(ids, scores):
            seen.append((ids.tolist(), scores and len(scores)))
            return torch.tensor([False])

        generator.generate(**prompt, eos_token_id=second, output_scores=True, stopping_criteria=[watch])
        return seen

    assert calls_of(model) == calls_of(original("llama3"))


def test_the_pad_token_can_be_meant(model, original):
    ids = torch.tensor([[120, 0, 121]])
    assert_same_generation(model, original("llama3"), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def test_token_types_have_to_mark_the_pictures(bundle):
    model = etkit.load(bundle("gemma3-vision"))
    inputs = media_inputs(model)
    for types in (None, torch.zeros_like(inputs["token_type_ids"])):
        with pytest.raises(etkit.UsageError, match="token_type_ids"):
            model.generate(**inputs | {"token_type_ids": types})


def test_streamer_gets_the_prompt_and_each_token(model):
    streamer = transformers.TextIteratorStreamer(model.tokenizer, skip_prompt=True)
    out = model.generate(token_ids(5), max_new_tokens=10, streamer=streamer)
    assert "".join(streamer) == model.tokenizer.decode(out[0, 5:])


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"input_ids": token_ids(4).repeat(2, 1)}, "Batches"),
        ({"num_beams": 2}, "num_beams"),
        ({"num_return_sequences": 2, "do_sample": True}, "num_return_sequences"),
        ({"assistant_model": object()}, "assistant_model"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[0, 1, 1, 1]])}, "Padding"),
        ({"input_ids": torch.tensor([[0, 0, 120, 121]])}, "Padding"),
        ({"token_type_ids": torch.ones(1, 4, dtype=torch.int64)}, "token_type_ids"),
        ({"input_ids": "Hello"}, "`input_ids` can't be of type str"),
        ({"input_ids": torch.ones(1, 4)}, "float32"),
        ({"max_new_tokens": "5"}, "`max_new_tokens` can't be of type str"),
        ({"generation_config": {"top_k": 1}}, "GenerationConfig"),
        ({"stopping_criteria": print}, "stopping_criteria"),
        ({"streamer": print}, "streamer"),
        ({"pixel_values": torch.zeros(1)}, "pixel_values"),
        ({"max_new_token": 3}, "max_new_token"),
        ({"input_ids": torch.tensor([[5000]])}, "5000"),
        ({"input_ids": token_ids(CONTEXT + 1)}, f"context is {CONTEXT}"),
    ],
)
def test_refuses_by_name(arguments, name, model):
    with pytest.raises(etkit.UsageError, match=name):
        model.generate(**{"input_ids": token_ids(4)} | arguments)


def test_a_full_context_stops_clearly_and_the_model_goes_on(model, original):
    assert model.reply({"input_ids": token_ids(CONTEXT - 3)}, max_new_tokens=50).finish_reason == "context"
    with pytest.warns(UserWarning, match="context"):
        assert model.generate(token_ids(CONTEXT - 3), max_new_tokens=50).shape[1] == CONTEXT + 1
    assert_same_generation(model, original("llama3"), {"input_ids": token_ids(9)})


def test_media_must_match_its_placeholders(bundle):
    model = etkit.load(bundle("llava"))
    inputs = media_inputs(model)
    with pytest.raises(etkit.UsageError, match=r"32 image placeholders.*16 embeddings"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:1]})


def test_split_bundle_generates_the_same(bundle, original):
    model = etkit.load(bundle("smolvlm", split=True))
    assert model.manifest.methods["vision_encoder"] == "vision_encoder.pte"
    assert_same_generation(model, original("smolvlm"), media_inputs(model))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(strategies.text(strategies.sampled_from("🙂한é パ\na")))
def test_streamed_pieces_join_to_whole_characters(text):
    tokenizer, pieces = make_tokenizer(), []
    stream = TextStream(tokenizer, (), pieces.append)
    for token in tokenizer.encode(text + "🙂한", add_special_tokens=False):
        stream.add(token)
    assert "".join(pieces) == text + "🙂한"


def test_the_runner_imports_nothing_of_the_exporter(bundle):
    code = "import sys, etkit; etkit.load(sys.argv[1]).chat().send('Hi', max_new_tokens=2); print(*sys.modules)"
    outcome = python("-c", code, bundle("llama3"))
    parts = {name.split(".")[1] for name in outcome.out.split() if name.startswith("etkit.")}
    assert "runtime" in parts and not parts & {"graph", "checkpoint", "capture", "quantize", "backends", "bundle"}
    assert outcome.err == ""
