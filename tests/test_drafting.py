"""Guessing tokens inside the file changes no logits, whatever the caller does."""

import random
from unittest import mock

import architectures
import pytest
import torch
from conftest import CHUNK, CONTEXT
from helpers import SMOLLM2, STORY, cli, stock_runner, stock_text

import etkit
from etkit.backends.xnnpack import drafting
from etkit.pte.native import load_program
from etkit.pte.profile import times_by_operator


def random_calls(seed, rewind, context=CONTEXT):
    """Each call's whole sequence, and how much of it is new. It mostly repeats itself, and fills the context."""
    rng, tokens, reached, source = random.Random(seed), [], 0, 0
    for _ in range(context * 2):
        event = rng.random()
        if len(tokens) == context or event < 0.002:
            tokens, reached = [], 0
        elif event < 0.05:
            del tokens[max(0, len(tokens) - rng.randint(1, 12), reached - (rewind or context)) :]
        count = min(rng.randint(2, CHUNK) if rng.random() < 0.04 or not tokens else 1, context - len(tokens))
        for _ in range(count):
            source = source + 1 if rng.random() < 0.95 else rng.randrange(len(tokens) + 1)
            is_copy = source < len(tokens) and rng.random() < 0.96
            source = source if source < len(tokens) else rng.randrange(len(tokens) + 1) - 1
            tokens.append(tokens[source] if is_copy else rng.randrange(100, 690))
        reached = max(reached, len(tokens))
        yield list(tokens), count


def call(model, tokens, count):
    ids, positions = torch.tensor([tokens[-count:]]), torch.arange(len(tokens) - count, len(tokens))
    if model.manifest.media:
        return model.programs["text_decoder"](model.programs["token_embedding"](ids), positions)[0, 0]
    return model.programs["forward"](ids, positions)[0, 0]


def largest_error(folder, reference, seed):
    model, found, runs = etkit.load(folder), [], []
    for tokens, count in random_calls(seed, model.manifest.limits.max_rewind):
        if not runs or tokens[: len(runs[-1])] != runs[-1]:
            runs.append([])
        runs[-1] = tokens
        found.append((len(runs) - 1, len(tokens) - 1, call(model, tokens, count)))
    with torch.no_grad():
        expected = [reference(input_ids=torch.tensor([tokens]), use_cache=False).logits[0] for tokens in runs]
    pairs = ((logits, expected[run][at]) for run, at, logits in found)
    return max(float((logits[: len(wanted)] - wanted).abs().max() / wanted.std()) for logits, wanted in pairs)


@pytest.mark.parametrize("name", ["llama3", "mistral", "gemma2", "gemma4", "gpt2", "granite-moe", "gemma3-vision"])
def test_any_sequence_of_calls_gives_transformers_logits(name, bundle, original):
    assert etkit.load(bundle(name)).manifest.drafting.most_tokens
    assert max(largest_error(bundle(name), original(name), seed) for seed in range(3)) <= 1e-3


@pytest.mark.parametrize("name", ["gpt_oss", "bloom", "deepseek_v3", "llama4_text"])
def test_so_it_does_with_other_kinds_of_attention(name, tmp_path):
    reference = architectures.write_checkpoint(name, tmp_path / name)
    folder = etkit.export(model=tmp_path / name, output=tmp_path / "b", quantize="none", chunk=CHUNK, context=CONTEXT)
    assert etkit.load(folder).manifest.drafting.most_tokens and largest_error(folder, reference, 0) <= 1e-3


def any_token_is_a_hit():
    kernel = drafting.Method.kernel

    def blind(method, name, *args, out):
        return kernel(method, name, *(args[:1] * 2 if name == "aten::ne.Tensor_out" else args), out=out)

    return mock.patch.object(drafting.Method, "kernel", blind)


def rewinds_go_unnoticed():
    only_if = drafting.Method.only_if

    def lax(method, comparison, left, right):
        return only_if(method, "le" if right == drafting._NEXT else comparison, left, right)

    return mock.patch.object(drafting.Method, "only_if", lax)


@pytest.mark.parametrize("fault", [any_token_is_a_hit, rewinds_go_unnoticed])
def test_those_sequences_find_a_planted_fault(fault, standin, original, tmp_path):
    options = {"quantize": "none", "chunk": CHUNK, "context": CONTEXT, "check": False}
    with fault():
        folder = etkit.export(model=standin("llama3"), output=tmp_path / "b", **options)
    assert max(largest_error(folder, original("llama3"), seed) for seed in range(3)) > 0.1


def passes(folder, calls, tmp_path):
    """How many of the calls go through the model, by the runtime's profiler."""
    model, program = etkit.load(folder), load_program(folder / "model.pte", profiled=True)
    method = program.load_method(model.manifest.decoder_method)
    model.programs[model.manifest.decoder_method] = lambda *inputs: method.call(inputs)[0]
    for tokens, count in calls:
        call(model, tokens, count)
    program.write_etdump_result_to_file(str(tmp_path / "dump"))
    return sum(any("Fully Connected" in name for name in times) for times in times_by_operator(tmp_path / "dump"))


@pytest.mark.parametrize("name", ["llama3", "smolvlm"])
def test_a_copy_takes_few_passes(name, bundle, tmp_path):
    text = list(range(200, 248))
    calls = [(text[:end], CHUNK) for end in (16, 32, 48)] + [(text + text[:end], 1) for end in range(1, 49)]
    assert passes(bundle(name), calls, tmp_path) <= 3 + 9
    assert passes(bundle(name, draft=False), calls, tmp_path) == len(calls)


@pytest.mark.parametrize("name", ["llama3", "gemma3"])
def test_sampled_replies_are_unchanged(name, bundle):
    replies = []
    for model in map(etkit.load, (bundle(name), bundle(name, draft=False))):
        torch.manual_seed(0)
        replies.append(model.chat().send(STORY, temperature=0.3, max_new_tokens=120).token_ids)
    assert replies[0] == replies[1]


def test_smollm2_proofreads_alike_in_the_stock_runner(bundle):
    request = [{"role": "user", "content": f"Copy this text, and mend its spelling.\n\n{STORY.replace('fog', 'fogg')}"}]
    folders = bundle(SMOLLM2, quantize="int8"), bundle(SMOLLM2, quantize="int8", draft=False, check=False)
    prompt = etkit.load(folders[0]).tokenizer.apply_chat_template(request, tokenize=False, add_generation_prompt=True)
    prompt += "The ferry left at dawn"  # so small a model may otherwise only promise to do it
    drafted, plain = (stock_text(stock_runner(folder), prompt, 60) for folder in folders)
    assert drafted == plain and "two cars and a crate of hens" in drafted


def test_a_position_outside_the_context_is_an_error(bundle):
    model = etkit.load(bundle("llama3"))
    expected = call(model, [200, 201], 2).clone()
    for position in (-1, -(2**40), CONTEXT, 2**40):
        with pytest.raises(RuntimeError):
            model.programs["forward"](torch.tensor([[200]]), torch.tensor([position]))
    assert torch.equal(call(model, [200, 201], 2), expected)


@pytest.mark.parametrize(("name", "cause"), [("lfm2", "taken back"), ("phi4-mini", "rotary embedding")])
def test_where_it_is_left_out_the_export_says_so(name, cause, standin, tmp_path):
    outcome = cli("export", "--model", standin(name), "-o", tmp_path / "b", "--context", CONTEXT)
    assert "Drafting is off, as" in outcome.out and cause in outcome.out
    assert cause in cli("inspect", tmp_path / "b").out


def test_a_model_that_keeps_one_position_by_itself_does_not_draft(standin, original, tmp_path):
    with mock.patch("transformers.models.llama.modeling_llama.slice_logits_to_keep", lambda x, kept: x[:, -1:]):
        options = {"quantize": "none", "chunk": CHUNK, "context": CONTEXT, "check": False}
        folder = etkit.export(model=standin("llama3"), output=tmp_path / "b", **options)
    assert "last position only" in etkit.load(folder).manifest.drafting.left_out
    assert largest_error(folder, original("llama3"), 0) <= 1e-3


def test_it_can_be_switched_off(standin, bundle, tmp_path):
    (tmp_path / "r.toml").write_text("draft = false")
    for number, options in enumerate((["--no-draft"], ["--recipe", tmp_path / "r.toml"])):
        assert cli("export", "--model", standin("llama3"), "-o", tmp_path / str(number), *options).status == 0
        assert etkit.load(tmp_path / str(number)).manifest.drafting.most_tokens == 0
        assert "Drafting: off" in cli("inspect", tmp_path / str(number)).out
    assert "Drafting: on" in cli("inspect", bundle("llama3") / "model.pte").out
    cli("export", "--model", standin("llama3"), "--backend", "pt2", "--no-draft").assert_error(2, "never drafts")
