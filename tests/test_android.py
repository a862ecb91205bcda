"""runners/android in a JVM, on an Android build of ExecuTorch itself."""

import json
import shutil

import app_android
import numpy as np
import pytest
from helpers import ROOT, SMOLLM2, STORY, python
from test_tools import CALL, REPLIES, THOUGHTS, TOOL, exported, trained  # noqa: F401
from test_transcripts import spoken  # noqa: F401

import etkit
from etkit.inputs import synthetic

pytestmark = pytest.mark.xdist_group("android")


def test_the_vectors_hold(vectors):
    app_android.java(f"-Dvectors={vectors}", "org.junit.runner.JUnitCore", "etkit.VectorsTest")


def test_the_vectors_find_planted_faults(vectors, tmp_path):
    """Each kind of vector is given a bundle, or a file, that is a little off."""
    folder = shutil.copytree(vectors, tmp_path / "v")
    for name, old, new in [("tagged", "</tool_call>", "</call>"), ("listed", '"indent": 4', '"indent": 2')]:
        manifest = folder / name / "etkit.json"
        manifest.write_text(manifest.read_text().replace(old, new))
    manifest = folder / "llava/etkit.json"
    manifest.write_text(manifest.read_text().replace('"rule": "crop"', '"rule": "stretch"'))
    (np.fromfile(folder / "44100.f32", "<f4") * 1.1).tofile(folder / "44100.f32")
    with pytest.raises(RuntimeError, match="Tests run: 6,  Failures: 4"):
        app_android.java(f"-Dvectors={folder}", "org.junit.runner.JUnitCore", "etkit.VectorsTest")


def test_three_turns_equal_transformers(bundle, original):
    texts = ["Repeat this: Un café à Zürich 🙂", "Repeat this: naïve señor 👍", "Thanks!"]
    options = [part for text in texts for part in ("--say", text)]
    outcome = python(ROOT / "scripts/run_app.py", "android", bundle(SMOLLM2), "--max-new-tokens", 24, *options)
    assert outcome.status == 0, outcome.err
    tokenizer, messages = etkit.load(bundle(SMOLLM2)).tokenizer, []
    for text, turn in zip(texts, map(json.loads, outcome.out.splitlines()), strict=True):
        messages.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = original(SMOLLM2).generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert turn["text"] == "".join(turn["pieces"]) == tokenizer.decode(ids, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": turn["text"]})
    assert "é" in messages[1]["content"]


def test_tools_and_thinking(trained):  # noqa: F811
    turns = [{"say": "When?"}, {"results": ["6:00"]}, {"say": "Thanks."}, {"results": ["6:00"]}]
    chats = [{"bundle": trained, "tools": [TOOL], "thinking": thinks, "chat": thinks} for thinks in (True, False)]
    results = app_android.run([chat | turn for turn in turns for chat in chats])  # they share one cache, in turns
    for thinks, (call, answer, bye, refusal) in {True: results[::2], False: results[1::2]}.items():
        assert call["tool_calls"] == [json.loads(CALL)] and "Give one result for each" in refusal["error"]
        assert [reply["text"] for reply in (call, answer, bye)] == ["", *REPLIES[1:]]
        assert [reply["thinking"] for reply in (call, answer, bye)] == [t[7:-8] if thinks else None for t in THOUGHTS]


def test_cancelling_trimming_and_a_reset(bundle):
    chat = {"bundle": bundle("llama3"), "system": "Be brief.", "max_new_tokens": 20}
    steps = [{"say": "Hi"}, {"say": "More", "cancel_after": 3}, {"say": STORY * 9}, *[{"say": STORY}] * 3]
    steps += [{"say": "Go on", "max_new_tokens": 190}, {"reset": True}, {"say": "Hi"}]
    first, cancelled, refused, *stories, long, _, again = app_android.run([chat | step for step in steps])
    assert (
        first["text"]
        == again["text"]
        == etkit.load(bundle("llama3")).chat("Be brief.").send("Hi", max_new_tokens=20).text
    )
    assert (cancelled["finish_reason"], "".join(cancelled["pieces"][3:]).strip()) == (
        "cancelled",
        "",
    ) and "too long" in refused["error"]
    assert {reply["finish_reason"] for reply in (*stories, long)} == {"length"}
    assert sum(reply["trimmed_turns"] for reply in stories) >= 2 and long["trimmed_turns"] >= 1


def test_pictures_and_sounds_give_the_python_runners_replies(bundle):
    """Several bundles in one process. Nothing needs resizing, where filters could differ."""
    sizes = {"smolvlm": (64, 32), "gemma3-vision": (48, 48), "qwen3-vl": (256, 256)}
    pictures = {name: synthetic.picture(0, *size) for name, size in sizes.items()}
    samples, schemes = synthetic.sound(0, 2, 16000), {"voxtral": "int4"}
    folders = {name: bundle(name, quantize=schemes.get(name, "none"), context=1024) for name in [*sizes, "voxtral"]}
    media = {name: {"pictures": [picture]} for name, picture in pictures.items()}
    media["voxtral"] = {"sounds": [app_android.sound(samples, 16000)]}
    steps = [{"bundle": folders[name], "say": STORY, "max_new_tokens": 8} | media[name] for name in folders]
    for name, reply in zip(folders, app_android.run(steps), strict=True):
        files = {"images": [pictures[name]]} if name in pictures else {"audio": [samples]}
        assert reply["text"] == etkit.load(folders[name]).chat().send(STORY, **files, max_new_tokens=8).text


def test_the_readmes_examples_run(bundle, spoken):  # noqa: F811
    whisper, minilm = (
        bundle(name, quantize="int8") for name in ("openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2")
    )
    samples, rate = spoken(STORY), 16000
    clip, picture = app_android.sound(synthetic.sound(0, 2, 16000), 16000), synthetic.picture(0, 32, 32)
    folders = {"text": bundle("llama3"), "image": bundle("llava"), "audio": bundle("voxtral"), "speech": whisper}
    steps = [{"example": kind, "bundle": folder} for kind, folder in (folders | {"embedding": minilm}).items()]
    steps = [step | {"pictures": [picture], "sounds": [clip]} for step in steps]
    longer = np.concatenate([samples, np.zeros(rate * 22, np.float32), samples, np.zeros(rate * 40, np.float32)])
    steps.append({"bundle": whisper, "transcribe": app_android.sound(longer, rate)})
    text, image, audio, _, embedded, transcript = app_android.run(steps)
    assert text["text"].startswith(etkit.load(folders["text"]).chat().send("Name a fruit.", max_new_tokens=30).text)
    assert image["text"].startswith(
        etkit.load(folders["image"]).chat().send("What is this?", [picture], max_new_tokens=9).text
    )
    assert audio["text"] and transcript["text"].lower().count("the captain slowed the engines") == 2
    assert transcript["text"].lower().rstrip(".").endswith("nobody spoke")
    np.testing.assert_allclose(embedded["embedding"], etkit.load(minilm).embed(["A ferry in fog"])[0], atol=1e-3)
    assert 'model.embed("A ferry in fog")' in (minilm / "README.md").read_text()


def test_a_damaged_bundle_is_an_error(own_bundle):
    (own_bundle / "model.pte").write_bytes((own_bundle / "model.pte").read_bytes()[:999])
    outcome = python(ROOT / "scripts/run_app.py", "android", own_bundle, "--say", "Hi")
    assert outcome.status == 1 and "incomplete" in outcome.err and "Traceback" not in outcome.err
    for text in ("{}", '{"format_version": 2, "ta'):
        (own_bundle / "etkit.json").write_text(text)
        [outcome] = app_android.run([{"bundle": own_bundle, "say": "Hi"}])
        assert "etkit.json is damaged" in outcome["error"]
