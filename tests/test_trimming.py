"""A conversation that outlives the context."""

import random
from unittest import mock

import pytest
import torch
import transformers
from app_process import run_app
from helpers import SMOLLM2, STORY, cli

import etkit
from etkit.inputs.messages import Message
from etkit.runtime.history import History

SYSTEM = "Answer in one short sentence."
QUESTIONS = [
    f"Name {kind} number {number}." for number in range(10) for kind in ("a fruit", "a river", "a bird", "a town")
]


@pytest.fixture(scope="module")
def small(bundle):
    return bundle(SMOLLM2, context=256, quantize="int8", check=False)


def rendering(tokenizer, turns, **options):
    roles = ["system", *["user", "assistant"] * len(turns)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, [SYSTEM, *turns], strict=False)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.xdist_group("trimming")
def test_forty_turns_in_256_positions(small):
    model, tokenizer = etkit.load(small), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chat, kept, reused = model.chat(SYSTEM), [], 0
    with mock.patch.object(model.decoder, "prefill", wraps=model.decoder.prefill) as prefill:
        for question in QUESTIONS:
            reply = chat.send(question, max_new_tokens=24)
            kept = [*kept[2 * reply.trimmed_turns :], question]
            assert prefill.call_args.args[0].input_ids.tolist() == rendering(tokenizer, kept)
            assert reply.text and reply.finish_reason != "context"
            kept.append(reply.text)
            reused += model.decoder.prefilled < 24
    assert reused >= 28 and 2 < len(kept) < 20


@pytest.mark.xdist_group("trimming")
def test_an_app_trims_as_python_does(small):
    tokenizer, kept = transformers.AutoTokenizer.from_pretrained(SMOLLM2), []
    turns = run_app("stock_text", small, "--system", SYSTEM, "--max-new-tokens", 24, *(f"--say={q}" for q in QUESTIONS))
    for question, turn in zip(QUESTIONS, turns, strict=True):
        kept = [*kept[2 * turn["trimmed_turns"] :], question]
        assert not turn["trimmed_turns"] or turn["segments"] == [rendering(tokenizer, kept, tokenize=False)]
        kept.append(turn["text"])
    assert 3 <= sum(turn["trimmed_turns"] > 0 for turn in turns) <= 12


@pytest.mark.parametrize("name", ["llama3", "lfm2"])
def test_a_reply_that_fills_the_context_goes_on(name, bundle, original):
    model = etkit.load(bundle(name))
    chat = model.chat()
    chat.send(STORY, max_new_tokens=30)
    before = model.prompter.chat([*chat.messages, Message("user", "More")])["input_ids"]
    reply = chat.send("More", max_new_tokens=180)
    assert (reply.finish_reason, reply.trimmed_turns, len(reply.token_ids), len(chat.messages)) == ("length", 1, 180, 2)
    fitted, after = 257 - before.shape[1], model.prompter.chat(chat.messages[:1])["input_ids"]
    start = original(name).generate(before, max_new_tokens=fitted, do_sample=False)[:, before.shape[1] :]
    whole = original(name).generate(torch.cat([after, start], 1), max_new_tokens=180 - fitted, do_sample=False)
    assert reply.token_ids == whole[0, reply.prompt_tokens :].tolist()
    app = run_app("stock_text", bundle(name), "--say", STORY, "--say", "More", "--max-new-tokens", 110)
    assert [turn["trimmed_turns"] for turn in app] == [0, 1]


def test_the_command_says_that_it_trimmed(bundle):
    outcome = cli("chat", bundle("llama3"), "--max-new-tokens", 5, stdin=f"{STORY}\n" * 4)
    assert "oldest" in outcome.err and "Error" not in outcome.err


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(30))
def test_only_whole_turns_go_and_no_more_than_needed(seed):
    rng, messages = random.Random(seed), [Message("system", "s" * 9)]
    for _ in range(rng.randint(1, 20)):
        roles = ["user", *["assistant", "tool"] * rng.randint(0, 2), "assistant"]
        messages += [Message(role, "x" * rng.randint(1, 8)) for role in roles]
    messages.pop()

    def length(kept):
        return sum(len(message.text) for message in kept)

    history = History(messages, lambda kept: {"input_ids": torch.zeros(1, length(kept))}, 200)
    assert history.make_room(20) == (length(messages) > 180)
    system, *rest = history.messages
    assert system is messages[0] and rest == messages[-len(rest) :] and rest[0].role == "user"
    if history.dropped:
        starts = [index for index, message in enumerate(messages) if message.role == "user"]
        half = (length([system, *messages[starts[-1] :]]) + 180) // 2
        assert length(history.messages) <= half < length([system, *messages[starts[history.dropped - 1] :]])
