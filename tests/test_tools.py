"""Tools and thinking: in Python, on the command line, and in an app on the stock runner."""

import contextlib
import functools
import json
from unittest import mock

import pytest
import standin_templates as templates
import torch
import transformers
from app_process import run_app
from conftest import CHUNK
from helpers import cli
from hypothesis import given, settings, strategies
from standin_processors import make_tokenizer

import etkit
from etkit.bundle.assistant import NO_TOOL_PIECES
from etkit.runtime.reading import ReplyReader, regions_of

pytestmark = pytest.mark.xdist_group("tools")


def tide(port: str, days: int = 1):
    """The tide.

    Args:
        port: Where
        days: How many
    """


TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "required": ["port"]}}}
CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'
TAGGED_CALL = f"<tool_call>{CALL}</tool_call>"


def tokenizer_with(template):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture(scope="module")
def exported(standin, tmp_path_factory):
    @functools.cache
    def export(template, model=None, context=1024):
        return etkit.export(
            model=model or standin("llama3"), processor=tokenizer_with(template), quantize="none", chunk=CHUNK,
            context=context, output=tmp_path_factory.mktemp("b") / "b",
        )  # fmt: skip

    return export


@contextlib.contextmanager
def saying(model, *replies):
    """The decoder's choices are dictated. Yields the text of each prompt."""
    prompts, waiting, tokens = [], list(replies), []

    def step(token=None):
        return torch.zeros(1, model.manifest.vocab_size).index_fill(1, torch.tensor(tokens.pop(0)), 50)

    def prefill(prompt, reuse):
        prompts.append(model.tokenizer.decode(prompt.input_ids))
        tokens[:] = model.tokenizer.encode(waiting.pop(0) + "<eos>", add_special_tokens=False)
        return step()

    with mock.patch.multiple(model.decoder, prefill=prefill, step=step):
        yield prompts


def rendered(template, messages, **options):
    return tokenizer_with(template).apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def test_a_call_its_result_and_the_answer(exported):
    model, text, thought = etkit.load(exported(templates.TAGGED)), [], []
    chat = model.chat("Be brief.", [tide], thinking=True)
    with saying(
        model, f"<think>\nA tool.\n</think>\n\nOne moment.\n{TAGGED_CALL}\n{TAGGED_CALL}", "At six."
    ) as prompts:
        reply = chat.send("When?", on_text=text.append, on_thinking=thought.append)
        assert (reply.thinking, reply.text) == ("".join(thought), "".join(text)) == ("A tool.", "One moment.")
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("tide", {"port": "Brest"})] * 2
        reply.tool_calls[0].arguments.clear()  # the caller's own copy
        with pytest.raises(etkit.UsageError, match="Results for them: 1"):
            chat.send_tool_results(["6:00"])
        assert chat.send_tool_results(["6:00", {"é": 6}]).text == "At six."
    calls = [{"function": json.loads(CALL)}] * 2
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "One moment.", "reasoning_content": "A tool.", "tool_calls": calls},
        *({"role": "tool", "content": result} for result in ("6:00", '{"é": 6}')),
    ]
    assert prompts == [rendered(templates.TAGGED, messages[:end], tools=[tide]) for end in (2, 5)]
    with pytest.raises(etkit.UsageError, match="No tool call is waiting"):
        chat.send_tool_results(["6:00"])


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (templates.LISTED, f"<|tool_call|>[{CALL}]"),
        (templates.LISTED, f"<tool_call>[{CALL}]"),
        (templates.BARE, CALL.replace("arguments", "parameters")),
        (templates.LISTED.replace("<|tool_call|>", "<|tool_call_start|>"), "<|tool_call_start|>[tide(port='Brest')]"),
    ],
    ids=["list", "list after another marker", "bare", "python"],
)
def test_other_formats_of_calls(template, said, exported):
    model = etkit.load(exported(template))
    with saying(model, said, "At six.") as prompts:
        chat = model.chat(tools=[TOOL])
        reply = chat.send("When?")
        chat.send_tool_results(["6:00"])
    assert (reply.text, [*map(vars, reply.tool_calls)]) == ("", [json.loads(CALL)])
    assert prompts[1].startswith(f"{prompts[0]}{said}<eos>")


def test_a_checkpoints_own_response_template_is_used(standin, tmp_path):
    tokenizer = tokenizer_with(templates.LISTED)
    call = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "kv-lines"}
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "(", "close": ")"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    model = etkit.load(etkit.export(model=standin("llama3"), processor=tokenizer, output=tmp_path / "b"))
    with saying(model, "(Hm)@tide port: Brest\ndays: 2;"):
        reply = model.chat(tools=[tide]).send("When?")
    assert (reply.thinking, reply.tool_calls[0].arguments) == ("Hm", {"port": "Brest", "days": 2})


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (CALL[:-1], "can't be parsed"),
        (CALL.replace("tide", "moon"), "no tool 'moon'"),
        (CALL.replace("port", "town"), "lacks the argument 'port'"),
        ('{"name": "tide", "arguments": "Brest"}', "not an object"),
        ("[1]", "names no tool"),
        ("", "can't be parsed"),
    ],
)
def test_a_malformed_call_keeps_its_text(body, problem, exported):
    model, bad = etkit.load(exported(templates.TAGGED)), f"<tool_call>{body}</tool_call>"
    chat = model.chat(tools=[TOOL])
    with saying(model, bad + TAGGED_CALL, "Sorry.") as prompts:
        reply = chat.send("When?")
        chat.send_tool_results(["6:00"])
    [malformed] = reply.malformed_calls
    assert (malformed.text, len(reply.tool_calls), reply.text) == (bad, 1, "") and problem in malformed.problem
    assert bad + TAGGED_CALL in prompts[1]


def test_a_call_that_is_cut_short_is_no_call(exported):
    model = etkit.load(exported(templates.TAGGED))
    length = len(model.tokenizer.encode(TAGGED_CALL, add_special_tokens=False))
    with saying(model, TAGGED_CALL):
        reply = model.chat(tools=[TOOL]).send("When?", max_new_tokens=length - 1)
    assert (reply.finish_reason, reply.tool_calls) == ("length", []) and "cut short" in reply.malformed_calls[0].problem


def test_markers_are_text_where_they_mean_nothing(exported):
    model, said = etkit.load(exported(templates.TAGGED)), f"Write <think> or {TAGGED_CALL} there. "
    with saying(model, said):
        reply = model.chat().send("How?")
    assert (reply.text, reply.thinking, reply.tool_calls) == (said, None, [])


def test_thinking_that_the_prompt_opens(exported):
    model = etkit.load(exported(templates.OPENED))
    with saying(model, "Hm.\n</think>\n\nYes.", "Hm, and on"):
        chat = model.chat(thinking=True)
        replies = chat.send("Is it?"), chat.send("Why?", max_new_tokens=3)
    assert (replies[0].thinking, replies[0].text) == ("Hm.", "Yes.")
    assert replies[1].thinking and (replies[1].text, len(chat.messages)) == ("", 2)


def test_an_answer_in_thinking_that_is_never_closed_is_text(exported):
    model, pieces = etkit.load(exported(templates.TAGGED)), []
    with saying(model, "<think>At six."):
        reply = model.chat().send("When?", on_text=pieces.append)
    assert (reply.text, reply.thinking, "".join(pieces)) == ("At six.", None, "At six.")


def test_a_reply_reads_the_same_in_any_pieces(exported):
    regions = regions_of(etkit.load(exported(templates.TAGGED)).dialect, has_tools=True, is_verbatim=False)
    words = strategies.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", " ", "\n", "a", "<t", CALL])

    def read(pieces):
        streamed = []
        reader = ReplyReader(regions, "", streamed.append, None)
        for piece in pieces:
            reader.add(piece)
        reader.close()
        assert "".join(streamed) == reader.text
        return reader.text, reader.thinking, reader._calls

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(strategies.lists(words, max_size=9).map("".join))
    def check(text):
        assert read(text) == read([text])

    check()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [TOOL]}, "takes no tools"),
        ({"tools": TOOL}, "a list"),
        ({"tools": [TOOL, TOOL]}, "Two tools are named 'tide'"),
        ({"tools": [{"description": "A"}]}, "Tool 1"),
        ({"tools": [lambda x: x]}, "docstring"),
        ({"thinking": True}, "doesn't think"),
        ({"thinking": "no"}, "True, False"),
    ],
)
def test_what_a_model_cannot_do_is_refused(options, words, bundle):
    with pytest.raises(etkit.UsageError, match=words):
        etkit.load(bundle("llama3")).chat(**options)


def test_mistrals_tokenizer_takes_tools(bundle):
    model = etkit.load(bundle("voxtral"))
    assert model.dialect.call_region["open"] == "[TOOL_CALLS]" and model.chat(tools=[tide]).send("Hi", max_new_tokens=2)


@pytest.mark.parametrize("template", [templates.TAGGED, templates.LISTED, templates.BARE], ids=range(3))
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_an_app_lists_its_tools_as_the_template_does(template, system, exported, tmp_path):
    tools = [transformers.utils.get_json_schema(tide), {"name": "né", "description": 'It\'s "so"', "strict": True}]
    (tmp_path / "t.json").write_text(json.dumps(tools))
    options = ["--tools", tmp_path / "t.json", "--no-thinking", *(["--system", system] if system else [])]
    [turn] = run_app("stock_text", exported(template), *options, "--say", "When?", "--max-new-tokens", 1)
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": "When?"}]
    assert turn["segments"] == [rendered(template, messages, tools=tools, enable_thinking=False)]


def test_pieces_that_would_be_wrong_are_left_out(exported):
    with pytest.warns(match=NO_TOOL_PIECES[:40]):
        prompt = etkit.load(exported(templates.NAMING)).manifest.device.prompt
    assert "tools" not in prompt and not any("tools" in form for form in prompt["turns"])
    assert etkit.load(exported(templates.BARE)).manifest.device.prompt["tools"]["escapes_results"]


THOUGHTS = ["<think>A tool.</think>", "<think>Tell it.</think>", "<think>Be kind.</think>"]
REPLIES = [TAGGED_CALL, "At six.", "Bye."]


@pytest.fixture(scope="module")
def trained(standin, exported):
    """A stand-in that has learnt one conversation by heart, with and without thinking."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(standin("llama3")), tokenizer_with(None)
    texts = []
    for thinks in (True, False):
        messages = []
        turns = [("user", "When?"), ("tool", "6:00"), ("user", "Thanks.")]
        for (role, content), thought, reply in zip(turns, THOUGHTS, REPLIES, strict=True):
            messages.append({"role": role, "content": content})
            prompt = rendered(templates.TAGGED, messages, tools=[TOOL], enable_thinking=thinks)
            texts.append(f"{prompt}{thought * thinks}{reply}<eos>")
            messages.append({"role": "assistant", "content": reply, "reasoning_content": thought[7:-8] * thinks})
    texts.append(texts[3] + "\n<turn>tool\n6:00<eos>\n<turn>assistant\n<think></think>At six.<eos>")  # an app's cache
    texts[-1] += "\n<turn>user\nThanks.<eos>\n<turn>assistant\n<think></think>Bye.<eos>"
    batch = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, text in zip(labels[:3], texts, strict=False):  # the thinking is the reply's own
        row[: len(tokenizer.encode(text[: text.rindex("<think>")], add_special_tokens=False))] = -100
    for row in labels[3:]:  # and without it, its markers are the prompt's
        row[torch.isin(row, torch.tensor(tokenizer.convert_tokens_to_ids(["<think>", "</think>"])))] = -100
    for row, text in zip(labels[3:6], texts[3:6], strict=True):
        row[: len(tokenizer.encode(text[: text.rindex("<think>")], add_special_tokens=False))] = -100
    for _ in range(200):
        optimizer.zero_grad()
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
    return exported(templates.TAGGED, model.eval())


@pytest.mark.parametrize("thinks", [True, False])
def test_the_same_conversation_through_each_interface(thinks, trained, tmp_path):
    (tmp_path / "t.json").write_text("\ufeff" + json.dumps([TOOL], indent=2), newline="\r\n")
    options = ["--tools", tmp_path / "t.json", "--thinking" if thinks else "--no-thinking"]
    expected = [
        {"text": "" if number == 0 else reply, "thinking": thought[7:-8] if thinks else None}
        | {"tool_calls": [json.loads(CALL)] * (number == 0), "malformed_calls": []}
        for number, (thought, reply) in enumerate(zip(THOUGHTS, REPLIES, strict=True))
    ]
    chat = cli("chat", trained, *options, "--json", stdin="When?\n/result 6:00\nThanks.\n")
    app = run_app("stock_text", trained, *options, "--say", "When?", "--result", "6:00", "--say", "Thanks.")
    for replies in (map(json.loads, chat.out.splitlines()), app):
        assert [{key: reply[key] for key in expected[0]} for reply in replies] == expected
    assert not thinks or ("A tool." not in app[2]["segments"][0] and "When?" in app[2]["segments"][0])
    first, second = (
        cli("generate", trained, *options, "--prompt", "When?", *more) for more in ([], ["--result", "6:00"])
    )
    assert (first.out, second.out) == (f"Call: {CALL}\n", "At six.\n") and ("A tool." in first.err) == thinks


def test_a_result_is_not_lost_while_another_is_missing(exported):
    model = etkit.load(exported(templates.TAGGED))
    given = mock.patch.multiple("etkit.cli.run", load_bundle=lambda _: model, read_tools=lambda _: [TOOL])
    with saying(model, TAGGED_CALL * 2, "At six.") as prompts, given:
        outcome = cli("chat", exported(templates.TAGGED), stdin="When?\n/result 6:00\nWell?\n/result 7:00\n")
    assert "Only 1 of 2" in outcome.err and outcome.out.endswith("At six.\n")
    assert "6:00" in prompts[1] and "7:00" in prompts[1] and "Well?" not in prompts[1]


def test_a_system_message_cannot_overrule_the_switch(exported):
    switch = "enable_thinking is false"
    model = etkit.load(exported(templates.TAGGED.replace(switch, f"{switch} and '/think' not in messages[0].content")))
    assert model.chat("/think", thinking=True) and model.chat("Be brief.", thinking=False)
    with pytest.raises(etkit.UsageError, match="switches thinking on"):
        model.chat("/think", thinking=False)


def test_wrong_files_and_options(exported, tmp_path):
    generate = ["generate", exported(templates.TAGGED), "--prompt", "When?", "--max-new-tokens", 2]
    for text, words in {"{": "is not JSON", "[]": "has no tools", "[3]": "Tool 1", "3": "neither"}.items():
        (tmp_path / "t.json").write_text(text)
        cli(*generate, "--tools", tmp_path / "t.json").assert_error(2, words)
    (tmp_path / "t.json").write_text(json.dumps(TOOL))
    cli(*generate, "--tools", tmp_path / "t.json", "--result", "6").assert_error(1, "calls: 0")
    cli(*generate, "--result", "6").assert_error(2, "--tools")
    cli(*generate, "--raw", "--no-thinking").assert_error(2, "--raw")


def test_verify_takes_conversations_with_tools(trained, standin, exported, tmp_path):
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Left out."}]
    record = {"messages": turns, "tools": [TOOL], "thinking": False}
    (tmp_path / "c.jsonl").write_text(f"\n{json.dumps(record)}\n")
    options = ["--model", standin("llama3"), "--cases", tmp_path / "c.jsonl", "--no-stock", "--steps", 40]
    same = cli("verify", exported(templates.TAGGED), *options, "--json").json()["replies"]["line 2"]
    assert same["same"] and same["bundle"] is same["original"] is None
    other = cli("verify", trained, *options)
    assert other.status == 1 and json.dumps(f"{TAGGED_CALL}<eos>") in other.out
    assert json.dumps(same["same"][:20], ensure_ascii=False)[:-1] in other.out.partition("  original  ")[2]
    (tmp_path / "c.jsonl").write_text(json.dumps(record | {"tools": [3]}))
    cli("verify", trained, *options).assert_error(2, "line 1")
