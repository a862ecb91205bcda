"""runners/react-native, in React Native ExecuTorch's own TypeScript under Node, on ExecuTorch's stock runners."""

import datetime
import json
import os
import shutil
import unicodedata

import app_react_native
import numpy as np
import pytest
import standin_tasks
import standin_templates
import tokenizers
import torch
import transformers
from helpers import STORY, edit_json, with_weights
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from standin_processors import make_tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import etkit
from etkit.bundle import react_native
from etkit.inputs import dates, synthetic
from etkit.spec.device import PromptPieces
from etkit.spec.manifest import read_manifest

pytestmark = pytest.mark.xdist_group("react-native")

TURNS, SYSTEM, LIMIT = ["Un café, 🙂?", STORY[:60], "And then?"], "Be brief.", 24


def do(job, **fields):
    return do_all(job, [fields])[0]


def do_all(job, cases, **environment):
    return app_react_native.run([{"job": job} | case for case in cases], **environment)


def chat(folder, turns, **settings):
    steps = [turn if isinstance(turn, dict) else {"say": turn} for turn in turns]
    return do("chat", folder=folder, settings={"maxNewTokens": LIMIT} | settings, steps=steps)


def session(folder, turns, override=None, **settings):
    history = do("session", folder=folder, settings={"maxNewTokens": LIMIT} | settings, turns=turns, override=override)
    assert isinstance(history, list), history
    return [message["content"] for message in history if message["role"] == "assistant"]


def texts(replies):
    return [reply.get("text", reply) for reply in replies]


def greedy(model, tokenizer, messages, limit=LIMIT, **options):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=limit)[0, inputs["input_ids"].shape[1] :].tolist()
    return ids[:-1] if ids[-1] == model.generation_config.eos_token_id else ids


def conversation(model, folder, turns, system=None, limit=LIMIT, token_by_token=False):
    """transformers' replies. The library's own session makes a string of each token alone."""
    tokenizer, replies = transformers.AutoTokenizer.from_pretrained(folder), []
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        ids = greedy(model, tokenizer, messages, limit)
        replies.append("".join(tokenizer.decode([token]) for token in ids) if token_by_token else tokenizer.decode(ids))
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies


def tools_of(vector):
    return [tool if "function" in tool else {"type": "", "function": tool} for tool in vector["tools"]]


@pytest.fixture(scope="module")
def cases(vectors):
    return json.loads((vectors / "vectors.json").read_bytes())


@pytest.fixture(scope="module")
def source(standin):
    """A plain decoder. With its head tied, it would repeat one token whatever the prompt."""
    return str(standin("llama3", tie_word_embeddings=False))


@pytest.fixture(scope="module")
def folder(source, bundle):
    return bundle(source, chunk=16, context=256)


@pytest.fixture(scope="module")
def model(source, original):
    return original(source)


def exported(source, folder, **options):
    return etkit.export(model=source, output=folder / "bundle", quantize="none", check=False, **options)


def prompt_job(folder, vector):
    settings = {"tools": tools_of(vector)} | ({} if vector["thinking"] is None else {"thinking": vector["thinking"]})
    system = [{"role": "system", "content": vector["system"]}] if vector["system"] else []
    return {"folder": folder, "settings": settings, "messages": system + vector["messages"]}


def test_prompts_are_the_templates_in_text_and_in_ids(vectors, cases):
    jobs = [prompt_job(vectors / vector["bundle"], vector) for vector in cases["prompts"]]
    for vector, parts in zip(cases["prompts"], do_all("prompt", jobs), strict=True):
        then = datetime.date.fromisoformat(vector["day"])
        expected = vector["prompt"].replace(f"{then:%d %B %Y}", f"{datetime.date.today():%d %B %Y}")
        assert isinstance(parts, list), parts
        assert "".join(parts) == expected
        assert all(parts)  # the runner refuses to prefill nothing
        encode = tokenizers.Tokenizer.from_file(str(vectors / vector["bundle"] / "device_tokenizer.json")).encode
        assert [token for part in parts for token in encode(part).ids] == encode(expected).ids


def test_earlier_replies_lose_their_thinking_and_what_follows_a_stop(vectors):
    for name, said in [("tagged", "<think>Hm.</think>\n\nYes.<eos>More"), ("opened", "Hm.</think>Yes.")]:
        tokenizer, question = (
            transformers.AutoTokenizer.from_pretrained(vectors / name),
            {"role": "user", "content": "?"},
        )
        given, kept = ([question, {"role": "assistant", "content": text}, question] for text in (said, "Yes."))
        expected = tokenizer.apply_chat_template(kept, tokenize=False, add_generation_prompt=True)
        assert "".join(do("prompt", folder=vectors / name, settings={}, messages=given)) == expected


def template_with(before_text):
    turns = {"first": {"before_text": before_text, "after_text": "!"}}
    pieces = PromptPieces(
        turns=turns, special_tokens=[], history_is_rewritten=False, dates=dates.markers([before_text])
    )
    return react_native.chat_template(pieces, turns, [before_text])


def test_text_of_the_checkpoint_and_the_user_stays_text():
    text = "{{ 1 + 1 }} {% generation %} {#- x #} %}\n \\n \\\" ' $& }} \r\t\u2028  {% if %} {- é🙂\x7f\\"
    assert do("rendered", chatTemplate=template_with(text), text=text, now="2031-03-01") == f"{text}{text}!"


def test_dates_have_every_field():
    marker = "{date:%Y %y %m %-m %B %b %d %-d %A %a %H %I %M %S %p %F %T}"
    start = datetime.datetime(2027, 12, 30, 0, 5)
    days = [start + datetime.timedelta(days=15 * step, hours=step) for step in range(25)]
    jobs = [{"chatTemplate": template_with(marker), "text": "", "now": day.isoformat()} for day in days]
    # In French, the library's own function would name the months so.
    assert do_all("rendered", jobs, LC_ALL="fr_FR.UTF-8") == [dates.filled(marker, day) + "!" for day in days]


def test_replies_are_read_as_in_python(vectors, cases):
    jobs = [
        vector | {"folder": vectors / vector["bundle"], "settings": {"tools": tools_of(vector)}}
        for vector in cases["replies"]
    ]
    for vector, reply in zip(cases["replies"], do_all("reply", jobs), strict=True):
        found = [reply["text"], reply["thinking"], reply["toolCalls"], len(reply["malformedCalls"])]
        assert found == [vector[key] for key in ("text", "thinking", "calls", "malformed")]


def test_an_answer_in_unclosed_thinking_is_text(vectors):
    reply = do("reply", folder=vectors / "tagged", settings={}, before="", said="<think>At six.")
    assert (reply["text"], reply["thinking"]) == ("At six.", None)


def test_tokens_are_joined_into_whole_characters(cases):
    jobs = [
        {"spelling": "byte_level", "tokens": [token["spelt"] for token in vector["tokens"]], "stopTexts": stops}
        for vector in cases["pieces"]
        for stops in [vector["stop_texts"]]
    ]
    assert ["".join(shown) for shown in do_all("pieces", jobs)] == [vector["text"] for vector in cases["pieces"]]
    tokens = ["▁Voil", "à", "▁", "<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "▁100%"]
    assert do("pieces", spelling="pieces", tokens=tokens, stopTexts=[]) == [" Voil", "à", " ", "🙂", " 100%"]
    added = ["<｜a b｜>", "Ġc"]
    assert do("pieces", spelling="byte_level", tokens=added, stopTexts=[]) == ["<｜a b｜>", " c"]


def test_broken_characters_are_replaced_as_in_python():
    edges = [0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC1, 0xC2, 0xE0, 0xE1, 0xED, 0xF0, 0xF1, 0xF4, 0xF5]
    noise, spelt = np.random.default_rng(0).choice(edges, 5000).tolist(), bytes_to_unicode()
    shown = do("pieces", spelling="byte_level", tokens=[spelt[byte] for byte in noise], stopTexts=[])
    assert "".join(shown) == bytes(noise).decode(errors="replace")


@pytest.mark.parametrize("name", ["plain", "mistral", "lfm2"])  # a plain cache, a ring, and a recurrent state
def test_both_chats_give_transformers_replies(name, folder, model, bundle, original):
    if name != "plain":
        folder, model = bundle(name), original(name)
    replies = chat(folder, TURNS, system=SYSTEM)
    assert texts(replies) == conversation(model, folder, TURNS, SYSTEM)
    assert ["".join(reply["streamed"]) for reply in replies] == texts(replies)
    expected = conversation(model, folder, TURNS, SYSTEM, token_by_token=True)
    assert session(folder, TURNS, system=SYSTEM) == expected
    assert (read_manifest(folder).limits.max_rewind is None) == (name == "plain")
    if name == "lfm2":  # without the reset, its state would hold each reply twice
        assert session(folder, TURNS, {"resetOnTurn": False}, system=SYSTEM) != expected


def test_a_character_in_several_tokens_is_kept_where_the_librarys_session_loses_it(source, original, tmp_path):
    spelt = bytes_to_unicode()
    halves = make_tokenizer().convert_tokens_to_ids([spelt[byte] for byte in range(0xA2, 0xE0)])

    def only_halves(weights):
        head = torch.zeros_like(weights["lm_head.weight"])
        head[halves] = torch.randn(head[halves].shape, generator=torch.Generator().manual_seed(0))
        return weights | {"lm_head.weight": head}

    changed = with_weights(source, tmp_path / "model", only_halves)
    folder = exported(changed, tmp_path, context=1024)
    expected = conversation(original(changed), folder, TURNS)
    assert texts(chat(folder, TURNS)) == expected and set("".join(expected)) > {"\ufffd"}
    assert session(folder, TURNS) == ["\ufffd" * LIMIT] * len(TURNS)


def test_the_script_and_the_example(source, folder, model, tmp_path):
    assert texts(app_react_native.chat(folder, TURNS, LIMIT, None)) == conversation(model, folder, TURNS)
    expected = conversation(model, folder, ["Name a fruit.", "And another?"], limit=128)
    assert "".join(do("example", folder=exported(source, tmp_path, context=512))) == "".join(expected)


def test_tokens_that_arrive_after_the_result_are_shown_once(folder, model):
    job = {"folder": folder, "settings": {"maxNewTokens": LIMIT}, "steps": [{"say": turn} for turn in TURNS]}
    [replies] = do_all("chat", [job], LATE_CALLBACKS="1")
    expected = conversation(model, folder, TURNS)
    assert ["".join(reply["streamed"]) for reply in replies] == expected


def test_tool_results_continue_the_turn(source, model, cases, tmp_path):
    tokenizer, tools = make_tokenizer(), cases["replies"][0]["tools"][:1]
    tokenizer.chat_template = standin_templates.TAGGED
    folder = exported(source, tmp_path, processor=tokenizer, context=512)
    first, second = chat(folder, ["Tide?", {"results": ["6:00"]}], tools=tools)
    roles = {"user": "Tide?", "assistant": first["text"], "tool": "6:00"}
    messages = [{"role": role, "content": text} for role, text in roles.items()]
    assert second["text"] == tokenizer.decode(greedy(model, tokenizer, messages, tools=tools))


def test_a_reply_ends_at_any_stop(folder, model, tmp_path):
    own_bundle = shutil.copytree(folder, tmp_path / "bundle")
    tokenizer = transformers.AutoTokenizer.from_pretrained(own_bundle)
    ids = greedy(model, tokenizer, [{"role": "user", "content": "Hi"}])
    whole = tokenizer.decode(ids)
    edit_json(own_bundle / "etkit.json", stop_texts=[whole[8:14]])
    [reply] = chat(own_bundle, ["Hi"])
    assert ("".join(reply["streamed"]), reply["finishReason"]) == (whole.partition(whole[8:14])[0], "stop")
    edit_json(own_bundle / "etkit.json", stop_texts=[], stop_tokens={ids[0]: tokenizer.convert_ids_to_tokens(ids[0])})
    [reply] = chat(own_bundle, ["Hi"])
    assert (reply["streamed"], reply["finishReason"]) == ([], "stop")


def test_stopping_and_resetting(folder):
    whole, cut, again = chat(folder, ["Hi", {"say": "Hi", "reset": True, "stopAfter": 3}, {"say": "Hi", "reset": True}])
    assert (whole["finishReason"], cut["finishReason"]) == ("length", "interrupted")
    assert cut["streamed"][:3] == whole["streamed"][:3] and len(cut["streamed"]) <= 4
    assert again == whole


def test_a_full_context_drops_old_turns_and_a_failed_turn_changes_nothing(folder, model):
    first, failed, second = chat(folder, [TURNS[0], STORY * 9, TURNS[2]], system=SYSTEM)
    assert "doesn't fit the context of 256" in failed["error"]
    assert texts([first, second]) == conversation(model, folder, TURNS[::2], SYSTEM)
    long = STORY * 2
    _, trimmed = chat(folder, [long, long], system=SYSTEM)
    assert (trimmed["trimmedTurns"], [trimmed["text"]]) == (1, conversation(model, folder, [long], SYSTEM))
    [endless] = chat(folder, ["Hi"], maxNewTokens=999)
    assert endless["finishReason"] == "context"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True).input_ids
    assert [endless["text"]] == conversation(model, folder, ["Hi"], limit=256 - len(prompt))


def test_a_reply_fills_a_context_that_cannot_be_rewound(standin, bundle, original):
    source = str(standin("mistral"))
    folder = bundle(source, chunk=16, context=256)
    assert read_manifest(folder).limits.max_rewind is not None
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True).input_ids
    [endless] = chat(folder, ["Hi"], maxNewTokens=999)
    assert endless["finishReason"] == "context"
    assert [endless["text"]] == conversation(original(source), folder, ["Hi"], limit=256 - len(prompt))


def test_text_is_put_in_the_tokenizers_unicode_form(source, model, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    folder = exported(source, tmp_path, processor=tokenizer)
    apart = unicodedata.normalize("NFD", "Un café à 한국")
    assert texts(chat(folder, [apart], system=apart)) == conversation(model, folder, [apart], apart)


def test_a_picture_is_the_processors_one_tile_or_is_refused(vectors, cases):
    jobs = [
        {
            "folder": vectors / vector["bundle"],
            "settings": {"pictures": "low" if vector["is_low"] else "high"},
            "picture": vector["picture"] | {"file": vectors / vector["picture"]["file"]},
        }
        for vector in cases["tiles"]
    ]
    for vector, outcome in zip(cases["tiles"], do_all("tile", jobs), strict=True):
        if vector["bundle"] not in ("llava", "gemma3-vision") and not vector["is_low"]:
            assert "tile" in outcome["error"]
            continue
        settings = transformers.AutoProcessor.from_pretrained(vectors / vector["bundle"]).image_processor
        pixels = (outcome["image"].transpose(1, 2, 0) * settings.image_std + settings.image_mean) * 255
        expected = np.fromfile(vectors / vector["tiles"][0]["file"], np.uint8).reshape(pixels.shape)
        assert np.abs(pixels - expected).mean() <= cases["tile_error"]


@pytest.mark.parametrize(("name", "side"), [("smolvlm", 32), ("llava", 32), ("gemma3-vision", 48)])
def test_a_chat_about_pictures(name, side, vectors, original, tmp_path):
    folder, picture = vectors / name, synthetic.picture(1, side, side)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    options = {"do_image_splitting": False, "size": {"longest_edge": side}} if name == "smolvlm" else {}
    np.asarray(picture).tofile(tmp_path / "a.rgb")
    shown = {"file": tmp_path / "a.rgb", "width": side, "height": side}

    def expected(turns, token_by_token):
        messages, replies = [], []
        for turn in turns:
            parts = [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": picture} for p in turn
            ]
            messages.append({"role": "user", "content": parts})
            ids = greedy(original(name), processor, messages, tokenize=True, return_dict=True, processor_kwargs=options)
            decode = processor.tokenizer.decode
            replies.append("".join(decode([token]) for token in ids) if token_by_token else decode(ids))
            messages.append({"role": "assistant", "content": [{"type": "text", "text": replies[-1]}]})
        return replies

    turns = [[shown, shown, "Alike?"], ["And this: ", shown, STORY * 3]]  # longer than one call takes
    assert texts(chat(folder, turns, pictures="low")) == expected(turns, False)
    assert session(folder, turns[:1], pictures="low") == expected(turns[:1], True)


def test_speech(tmp_path):
    table = "model.decoder.embed_tokens.weight"  # at its full size, the tied head only repeats the last token
    usual, sound = standin_tasks.recognizer(tmp_path / "usual"), synthetic.sound(1, 1.4, 16000)
    source = with_weights(usual, tmp_path / "whisper", lambda weights: weights | {table: weights[table] / 10})
    folder = exported(source, tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(source)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    language = standin_tasks.LANGUAGES[1]
    names = ["startoftranscript", language, "transcribe", "notimestamps"]
    ids = processor.tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names])
    with torch.no_grad():  # as the library decodes: greedily, and with no token barred
        states = model.model.encoder(processor(sound, sampling_rate=16000, return_tensors="pt").input_features)
        while len(ids) < 128 and ids[-1] != model.config.eos_token_id:
            ids.append(int(model(encoder_outputs=states, decoder_input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    expected = processor.tokenizer.backend_tokenizer.decode(ids).strip()
    found = do("transcribe", folder=folder, samples=sound.tolist(), language=language)
    assert len(set(expected)) > 5 and found["text"] == expected
    assert sorted(found["languages"]) == sorted(standin_tasks.LANGUAGES)


def test_embeddings(tmp_path):
    head, text = [modules.Pooling(64), modules.Normalize()], "Un café 🙂"
    source = standin_tasks.embedder(tmp_path / "m", "bert", head, prompts={"query": "Find: "})
    folder = exported(source, tmp_path)
    jobs = [{"folder": folder, "text": text} | named for named in ({}, {"promptName": "query"}, {"promptName": "x"})]
    plain, query, unknown = do_all("embed", jobs)
    reference = SentenceTransformer(str(source), device="cpu")
    np.testing.assert_allclose(plain, reference.encode(text), atol=1e-5)
    np.testing.assert_allclose(query, reference.encode(text, prompt_name="query"), atol=1e-5)
    assert "It has: query" in unknown["error"]
    assert "for feature-extraction, not for text-generation" in chat(folder, ["Hi"])["error"]
    assert read_manifest(folder).device.react_native is None


def test_what_a_bundle_cannot_do_is_refused(folder, vectors, cases, tmp_path):
    tools = cases["replies"][0]["tools"][:1]
    ring = shutil.copytree(vectors / "tagged", tmp_path / "ring")
    edit_json(ring / "etkit.json", limits=read_manifest(ring).limits.model_dump() | {"max_rewind": 9})
    cut, damaged = (shutil.copytree(folder, tmp_path / name) for name in ("cut", "damaged"))
    os.truncate(cut / "model.pte", 1000)
    os.truncate(damaged / "etkit.json", 1000)
    refusals = {
        "has no etkit.json": (tmp_path, {}),
        "model.pte is missing or incomplete": (cut, {}),
        "etkit.json is damaged": (damaged, {}),
        "no pieces for tools": (folder, {"tools": tools}),
        "no pieces for thinking on": (folder, {"thinking": True}),
        "no pieces for thinking off": (vectors / "opened", {"thinking": False}),
        "no image encoder": (folder, {"pictures": "low"}),
        "from 0 to 1": (folder, {"temperature": 1.5}),
        "Use openChat": (ring, {"tools": tools}),
    }
    jobs = [{"folder": place, "settings": settings, "turns": []} for place, settings in refusals.values()]
    for words, outcome in zip(refusals, do_all("session", jobs), strict=True):
        assert words in outcome["error"]


def test_an_older_bundle_opens_in_python_and_says_what_to_do_in_the_app(own_bundle):
    manifest = read_manifest(own_bundle)
    manifest.device.react_native = None
    manifest.write(own_bundle)
    assert etkit.load(own_bundle).chat().send("Hi", max_new_tokens=2).token_ids
    with pytest.raises(RuntimeError, match="Export the model again"):
        app_react_native.chat(own_bundle, ["Hi"], 2, None)
