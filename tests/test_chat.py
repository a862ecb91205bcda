"""Several turns: the cache is reused where it can be, and the logits never show it."""

import json
import os
import sys
import time

import pexpect
import pytest
import torch
from conftest import WITH_PICTURES
from helpers import STORY, cli, token_ids
from hypothesis import given, settings, strategies

import etkit
from etkit.inputs import synthetic
from etkit.inputs.messages import Message
from etkit.inputs.stitching import Prompt

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ["llama3", "gemma3", "lfm2", "qwen3.5", "phi4-mini"])
def test_any_edit_of_the_history_gives_a_fresh_runs_logits(name, bundle):
    """Nothing of a dropped ending stays cached, though rings and recurrent states can't go back far or at all."""
    model, fresh = etkit.load(bundle(name)), etkit.load(bundle(name))

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(
        strategies.lists(
            strategies.tuples(strategies.integers(0, 40), strategies.integers(1, 40)), min_size=2, max_size=5
        )
    )
    def check(edits):
        ids = token_ids(0)[0]
        for seed, (dropped, added) in enumerate(edits):
            ids = torch.cat([ids[: max(0, len(ids) - dropped)], token_ids(added, seed)[0]])
            expected = fresh.decoder.prefill(Prompt(ids, []))
            assert (model.decoder.prefill(Prompt(ids, []), reuse=True) - expected).abs().max() <= 1e-3 * expected.std()

    check()


@pytest.mark.parametrize("name", WITH_PICTURES)
def test_three_turns_with_pictures_equal_transformers(name, bundle, original):
    model = etkit.load(bundle(name, context=1024))
    chat = model.chat("Be brief.")
    for seed in range(3):
        reply = chat.send("And this?", [synthetic.picture(seed, 50, 40)], max_new_tokens=6)
        inputs = model.prompter.chat(chat.messages[:-1])
        assert reply.token_ids == original(name).generate(**inputs, max_new_tokens=6, do_sample=False)[0, -6:].tolist()


def test_another_picture_in_the_same_place_is_not_reused(bundle):
    model = etkit.load(bundle("llava"))
    inputs = [model.prompter.chat([Message("user", "What?", [synthetic.picture(seed, 40, 40)])]) for seed in range(2)]
    replies = [model.reply(own, reuse=True, max_new_tokens=8).token_ids for own in inputs]
    assert replies[0] != replies[1] == model.reply(inputs[1], max_new_tokens=8).token_ids


def test_turn_five_computes_only_what_is_new(bundle):
    model = etkit.load(bundle("llama3", context=2048))
    chat = model.chat()
    for _ in range(4):
        chat.send(STORY * 3, max_new_tokens=4)
    assert chat.send("Why?", max_new_tokens=4).prompt_tokens > 900 and model.decoder.prefilled < 25


def test_ctrl_c_keeps_the_conversation(bundle):
    model, pieces = etkit.load(bundle("lfm2")), []

    def interrupt(piece):
        pieces.append(piece)
        if len(pieces) == 3:
            raise KeyboardInterrupt

    chat = model.chat()
    reply = chat.send("Hello", on_text=interrupt)
    assert (reply.finish_reason, reply.text, len(chat.messages)) == ("interrupted", "".join(pieces), 2)
    second = chat.send("Go on", max_new_tokens=5)
    assert second.token_ids == model.reply(model.prompter.chat(chat.messages[:-1]), max_new_tokens=5).token_ids


def test_the_command_survives_bad_turns(bundle, tmp_path):
    synthetic.picture(0, 40, 40).save(tmp_path / "a b.png")
    lines = ["/image absent.png", f'/image "{tmp_path / "a b.png"}"', "What?", STORY * 9, "More"]
    outcome = cli("chat", bundle("llava"), "--max-new-tokens", 5, stdin="\r\n".join(lines))
    chat = etkit.load(bundle("llava")).chat()
    expected = [chat.send("What?", [tmp_path / "a b.png"], max_new_tokens=5), chat.send("More", max_new_tokens=5)]
    assert (outcome.status, outcome.out) == (0, "".join(reply.text + "\n" for reply in expected))
    assert "absent.png" in outcome.err and "context is 256" in outcome.err


def test_the_commands_of_a_chat(bundle):
    lines = ["One", "/system Be brief.", "Two", "/hlep", "/help", "/reset", "/usr/bin is a folder"]
    outcome = cli("chat", bundle("llama3"), "--max-new-tokens", 3, "--json", stdin="\n".join(lines))
    replies, model = [*map(json.loads, outcome.out.splitlines())], etkit.load(bundle("llama3"))
    system, first = (
        Message("system", "Be brief."),
        [Message("user", "One"), Message("assistant", replies[0]["text"].lstrip(" "))],
    )
    prompts = [first[:1], [system, *first, Message("user", "Two")], [system, Message("user", lines[-1])]]
    expected = [model.reply(model.prompter.chat(messages), max_new_tokens=3) for messages in prompts]
    assert [reply["token_ids"] for reply in replies] == [reply.token_ids for reply in expected]
    assert "Did you mean '/help'" in outcome.err and "/system TEXT" in outcome.err


def test_pasting_editing_and_history_in_a_terminal(bundle):
    command = ["-m", "etkit", "chat", str(bundle("llama3")), "--max-new-tokens", "3", "--json"]
    terminal = pexpect.spawn(sys.executable, command, encoding="utf-8", env=os.environ | {"TERM": "xterm"}, timeout=90)
    chat, block = etkit.load(bundle("llama3")).chat(), "  def f():\n\n/quit\n    pass"
    typed = [(f"\x1b[200~{block}\x1b[201~", block), ("ac\x1b[Db", "abc"), ("\x1b[Ad", "abcd")]
    for keys, message in typed:
        terminal.expect_exact("\x1b[?2004h")  # it is ready for a paste
        terminal.expect_exact(">")
        time.sleep(0.3)  # its history loads in the background
        terminal.send(keys + "\r")
        terminal.expect(r'"prompt_tokens": (\d+)')
        assert int(terminal.match[1]) == chat.send(message, max_new_tokens=3).prompt_tokens
    terminal.expect_exact("\x1b[?2004h")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
