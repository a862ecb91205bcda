"""Whisper's export and its methods, on a stand-in. test_transcripts.py has real weights and words."""

import functools
import json
from unittest import mock

import app_loops
import numpy as np
import peft
import pytest
import standin_tasks
import torch
import transformers
from helpers import cli, edit_json, write_sound
from hypothesis import given, settings, strategies
from pytorch_tokenizers import pytorch_tokenizers_cpp

import etkit
from etkit.backends.xnnpack import attention, nodes, operators
from etkit.capture import speech
from etkit.inputs import synthetic
from etkit.runtime.windows import Rules

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("speech")]

SOUND = synthetic.sound(1, 1.4, 16000)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return standin_tasks.recognizer(tmp_path_factory.mktemp("whisper") / "whisper")


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    return functools.cache(
        lambda **options: etkit.export(model=source, output=tmp_path_factory.mktemp("b") / "b", **options)
    )


@pytest.fixture(scope="module")
def folder(exported):
    return exported(quantize="none")


@pytest.fixture(scope="module")
def model(folder):
    return etkit.load(folder)


@pytest.fixture(scope="module")
def reference(source):
    return transformers.WhisperForConditionalGeneration.from_pretrained(source)


@pytest.fixture(scope="module")
def features(source):
    processor = transformers.AutoProcessor.from_pretrained(source)
    return functools.partial(processor, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)


def assert_close(found, expected):
    assert ((found - expected).abs().amax(-1) / expected.std(-1)).max() <= 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": "french", "task": "translate"},
        {"language": "de", "max_new_tokens": 150, "min_new_tokens": 150},
        {"language": "en", "prompt_ids": torch.tensor([707, 101, 230, 305])},
        {"language": "en", "temperature": 0.8},
    ],
    ids=["detected", "translated", "past a block", "prompted", "sampled"],
)
def test_generates_as_transformers(options, model, reference, features):
    results = []
    for generator in (model, reference):
        torch.manual_seed(3)
        wanted = {"return_dict_in_generate": True, "output_logits": True, "force_unique_generate_call": True}
        results.append(generator.generate(**features(SOUND), **options, **wanted))
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    assert_close(*(torch.cat(result.logits) for result in results))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"condition_on_prev_tokens": True},
        {"no_speech_threshold": 1e-4, "logprob_threshold": -3.0, "temperature": 0.0},
    ],
)
def test_generates_over_several_windows_as_transformers(options, model, reference, features):
    inputs = features(synthetic.sound(2, 5.3, 16000), truncation=False, padding="longest")
    ours, theirs = (one.generate(**inputs, return_timestamps=True, **options) for one in (model, reference))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"return_token_timestamps": True}, "return_token_timestamps"),
        ({"language": "klingon"}, "klingon"),
        ({"input_features": torch.zeros(2, 80, 200)}, "shape"),
        ({"max_new_tokens": "9"}, "max_new_tokens"),
    ],
)
def test_what_generate_cannot_do_is_refused(options, word, model, features):
    with pytest.raises(etkit.UsageError, match=word):
        model.generate(**{**features(SOUND), **options})


def test_keys_and_values_are_computed_once_a_window(folder):
    """Past position 0 the decoder doesn't read the encoder's output, and at position 0 it forgets the last window."""
    decode, token = app_loops.method(folder / "model.pte", "decode"), torch.tensor([[101]])
    first, second = torch.randn(2, 1, 100, 64, generator=torch.Generator().manual_seed(0))

    def logits(at_start, later):
        decode(token, torch.tensor([0]), at_start)
        return decode(token, torch.tensor([1]), later)

    expected = logits(first, first)
    assert not torch.allclose(logits(second, second), expected, atol=1e-3)
    assert torch.equal(logits(first, torch.full_like(first, torch.nan)), expected)


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("<|startoftranscript|>", {"task": "transcribe"}),
        ("<pad>", {"task": "transcribe"}),  # 0, which is Android's default
        ("<|translate|>", {"task": "translate"}),
        ("<|de|>", {"language": "de"}),
        ("<|fr|> translated", {"language": "fr", "task": "translate"}),
    ],
)
def test_the_speech_runners_start_token_sets_the_prompt(start, options, folder, model, reference, features):
    token = model.tokenizer.convert_tokens_to_ids(start.split()[0]) + 1_000_000 * ("translated" in start)
    wanted = {"return_dict_in_generate": True, "force_unique_generate_call": True, "max_new_tokens": 12}
    [expected] = reference.generate(**features(SOUND), **options, **wanted).sequences.tolist()
    assert app_loops.speech_runner(folder, SOUND, token, 15) == expected[1:]


@pytest.mark.parametrize("length", [201, 12345, 32000])
def test_react_natives_methods(length, folder, reference, features):
    sound, tokens = synthetic.sound(3, 2, 16000)[:length], [701, 702, 706, 709, 101, 230]
    expected = reference(features(sound).input_features, decoder_input_ids=torch.tensor([tokens])).logits[0].detach()
    assert_close(app_loops.react_native(folder, sound, tokens), expected)


def test_react_natives_schema_and_tokenizer(folder, model, reference):
    samples = {"kind": "range", "range": {"min": 1, "max": 32000, "step": 1}}
    states = [{"kind": "constant", "value": size} for size in (1, 100, 64)]
    assert app_loops.schema(folder) == {
        "encode": {
            "inputs": [{"kind": "Tensor", "dtype": "float32", "shape": [samples]}],
            "outputs": [{"kind": "Tensor", "dtype": "float32", "shape": states}],
            "runtimeConstraints": [],
        }
    }
    tokenizer = pytorch_tokenizers_cpp.HFTokenizer()
    tokenizer.load(str(folder / model.manifest.device.tokenizer.file))
    assert tokenizer.vocab_size() == reference.config.vocab_size  # it makes the logits' tensor of that size


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"quantize": "int4"},
        {"quantize": "int4", "calibration": "none"},
        {"backend": "pt2"},
        {"backend": "pt2", "stateless": True, "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_every_scheme_passes_its_check_and_runs(options, exported):
    model = etkit.load(exported(**options))
    assert model.manifest.precision == options.get("quantize", options.get("dtype", "float32"))
    assert model.manifest.fidelity["positions"] > 128
    assert model.transcribe(SOUND, "en").prompt_tokens >= 3


def in_the_trace(layer):
    trace = speech.trace

    def faulty(function, types, sizes, model):
        with model.get_submodule(layer).register_forward_hook(lambda module, args, output: output * 1.03):
            return trace(function, types, sizes, model)

    return mock.patch.object(speech, "trace", faulty)


def scaled(module, name):
    original = getattr(module, name)
    return mock.patch.object(
        module, name, lambda method, *args: nodes.binary(method, "Multiply", original(method, *args), 1.03)
    )


FAULTS = {
    "encoder": lambda: in_the_trace("model.encoder.layers.1.fc2"),
    "keys of the sound": lambda: in_the_trace("model.decoder.layers.0.encoder_attn.k_proj"),
    "decoder": lambda: in_the_trace("model.decoder.layers.1.fc1"),
    "lowered cross-attention": lambda: scaled(attention, "_over_held"),
    "lowered activation": lambda: scaled(operators, "unary"),
    "forced prompt": lambda: mock.patch.object(speech, "_FORCED", 0.001),
    "barred tokens": lambda: mock.patch.object(speech, "_BARRED", 0.0),
}


@pytest.mark.parametrize("scheme", ["none", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_export(fault, scheme, source, tmp_path):
    with FAULTS[fault](), pytest.raises(etkit.CheckError, match="not faithful"):
        etkit.export(model=source, output=tmp_path / "b", quantize=scheme)


def test_a_lora_and_a_loaded_model(source, features, tmp_path):
    base = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    expected = adapted.generate(**features(SOUND), language="de").tolist()
    processor = transformers.AutoProcessor.from_pretrained(source)
    for name, given_model in {
        "saved": {"model": tmp_path / "lora"},
        "loaded": {"model": adapted, "processor": processor},
    }.items():
        model = etkit.load(etkit.export(**given_model, output=tmp_path / name, quantize="none"))
        assert model.generate(**features(SOUND), language="de").tolist() == expected


@pytest.mark.parametrize(
    "fixed",
    [{"language": "french", "task": "translate"}, {"forced_decoder_ids": [[1, 704], [2, 705]]}],
    ids=["new", "old"],
)
def test_a_fine_tunes_own_language_and_task_are_the_defaults(fixed, tmp_path):
    folder = etkit.export(
        model=standin_tasks.recognizer(tmp_path / "m", **fixed), output=tmp_path / "b", quantize="none"
    )
    model = etkit.load(folder)
    assert (model.speech.language, model.speech.task) == ("fr", "translate")
    prompt = model.tokenizer.convert_ids_to_tokens(app_loops.speech_runner(folder, SOUND, 0, 3))
    assert prompt == ["<|fr|>", "<|translate|>", "<|notimestamps|>"]


def test_calibration_on_your_own_recordings(source, exported, tmp_path):
    lines = [{"audio": write_sound(tmp_path / f"{n}.wav", 1.5, n).name, "text": "Mind the gap. " * 9} for n in range(5)]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, lines)))
    own = etkit.export(model=source, output=tmp_path / "b", quantize="int4", calibration=tmp_path / "c.jsonl")
    assert (own / "model.pte").read_bytes() != (exported(quantize="int4") / "model.pte").read_bytes()
    (tmp_path / "c.txt").write_text("Mind the gap.\n")
    outcome = cli(
        "export", "--model", source, "-o", tmp_path / "c", "--quantize", "int4", "--calibration", tmp_path / "c.txt"
    )
    outcome.assert_error(2, "line 1", '"audio"')


def test_what_cannot_be_exported_is_refused(source, tmp_path):
    cli("export", "--model", source, "-o", tmp_path / "b", "--context", 64).assert_error(
        2, "context", "speech recognizer"
    )
    other = standin_tasks.recognizer(tmp_path / "m")
    edit_json(other / "processor_config.json", feature_extractor=transformers.WhisperFeatureExtractor().to_dict())
    cli("export", "--model", other, "-o", tmp_path / "b").assert_error(1, "[80, 200]", "[80, 3000]")


def test_verify_inspect_and_bench(folder, source, tmp_path):
    report, sound = tmp_path / "report.html", write_sound(tmp_path / "a.wav", 3)
    verdict = cli("verify", folder, "--model", source, "--json", "--report", report).json()
    assert verdict["passed"] and "speech runner" in [case["name"] for case in verdict["cases"]] and report.exists()
    assert (
        cli("verify", folder, "--model", source, "--audio", sound, "--json").json()["cases"][0]["name"] == "recording 1"
    )
    cli("verify", folder, "--model", source, "--prompt", "Hi").assert_error(2, "prompts", "speech recognizer")
    summary = cli("inspect", folder, "--json").json()["model.pte"]
    assert set(summary["methods"]) == {"encoder", "text_decoder", "encode", "decode"} and summary["problems"] == []
    figures = cli("bench", folder, "--runs", 1, "--profile", "--json").json()
    assert figures["decode_tokens_per_second"]["median"] > 0
    assert list(figures["profile"]) == ["the encoder", "the first token", "a later token"]


def test_a_wrong_verb_names_the_right_one(folder, model, bundle, tmp_path):
    for verb in (["generate", "--prompt", "Hi"], ["chat"], ["embed", "Hi"]):
        cli(verb[0], folder, *verb[1:]).assert_error(2, "speech recognizer", "etkit transcribe")
    with pytest.raises(etkit.UsageError, match=r"model\.transcribe\(\)"):
        model.embed(["Hi"])
    sound = write_sound(tmp_path / "a.wav", 1)
    cli("transcribe", bundle("llama3"), sound).assert_error(2, "no audio encoder", "etkit generate")
    cli("embed", bundle("llama3"), "Hi").assert_error(2, "language model", "etkit generate")


@pytest.mark.parametrize(
    ("options", "word"),
    [({"language": "frenhc"}, "french"), ({"task": "summarize"}, "translate"), ({"num_beams": 3}, "num_beams")],
)
def test_a_wrong_option_is_refused_even_in_silence(options, word, model):
    with pytest.raises(etkit.UsageError, match=word):
        model.transcribe(np.zeros(16000, np.float32), **options)


def test_any_recording_comes_to_an_end_with_rising_times(model):
    """Random weights give every kind of nonsense: loops, no end, and times past the sound."""

    @settings(max_examples=10, derandomize=True, deadline=None, database=None)
    @given(strategies.integers(1, 80000), strategies.integers(0, 99))
    def check(length, seed):
        segments = model.transcribe(synthetic.sound(seed, 5, 16000)[:length]).segments
        times = [time for segment in segments for time in (segment.start, segment.end)]
        assert times == sorted(times) and all(0 <= time <= length / 16000 + 0.01 for time in times)

    check()


def test_the_rules_for_timestamps_are_transformers(model, reference):
    config, random = reference.generation_config, torch.Generator().manual_seed(0)
    ours, theirs = Rules(model.speech, 3, is_timed=True), transformers.WhisperTimeStampLogitsProcessor(config, 3)
    for _ in range(20):
        ids = torch.tensor([[701, 702, 706]])
        for _ in range(12):
            scores = 3 * torch.randn(1, reference.config.vocab_size, generator=random)
            scores[:, config.suppress_tokens] = -torch.inf
            expected = theirs(ids, scores.clone())
            assert torch.equal(ours(ids, scores), expected)
            ids = torch.cat([ids, expected.argmax(1, keepdim=True)], 1)
