"""etkit as a guest in someone's program: its threads, its callbacks and its logging."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import python

import etkit

pytestmark = pytest.mark.quick


def test_overlapping_calls_get_their_own_replies(bundle):
    models, prompts = (
        [etkit.load(bundle("llama3")) for _ in range(2)],
        [f"{n} figs and {n * n} plums" for n in range(12)],
    )

    def reply(number):
        return models[number % 2].chat().send(prompts[number], max_new_tokens=30).token_ids

    def settings():
        return (
            logging.root.manager.disable,
            logging.getLogRecordFactory(),
            list(warnings.filters),
            torch.get_num_threads(),
        )

    alone, before = list(map(reply, range(12))), settings()
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(12))) == alone
    assert settings() == before


def test_a_nested_call_is_refused_and_harms_nothing(bundle):
    model, refusals = etkit.load(bundle("llama3")), []

    def nested(piece):
        with pytest.raises(etkit.UsageError, match="middle of a reply") as refusal:
            model.chat().send("Something else")
        refusals.append(refusal)

    replies = [model.chat().send("Hi", on_text=on_text, max_new_tokens=8).token_ids for on_text in (nested, None)]
    assert refusals and replies[0] == replies[1]


PROGRAM = """
import logging, sys, etkit
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
model.register_forward_hook(lambda *args: logging.getLogger("app").warning("from the program"))
before = list(logging.root.handlers), logging.root.level, logging.root.manager.disable
etkit.load(etkit.export(model=model, processor=tokenizer, output=sys.argv[2])).chat().send("Hi", max_new_tokens=2)
assert before == (logging.root.handlers, logging.root.level, logging.root.manager.disable)
"""


def test_the_programs_own_logging_goes_on_during_an_export(standin, tmp_path):
    outcome = python("-c", PROGRAM, standin("llama3"), tmp_path / "b")
    assert outcome.status == 0 and "from the program" in outcome.err, outcome.err
