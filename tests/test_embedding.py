"""Embedders against sentence-transformers: stand-ins for each kind of transformer and module, and real ones."""

import json
import shutil
from unittest import mock

import app_loops
import numpy as np
import peft
import pytest
import standin_tasks
import tokenizers
import torch
from helpers import STORY, cli, edit_json
from hypothesis import given, settings, strategies
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import etkit
from etkit.backends.xnnpack import attention, nodes
from etkit.capture import embedding
from etkit.checkpoint import pooling

pytestmark = pytest.mark.xdist_group("embedding")
quick = pytest.mark.quick

TEXTS = ["", "a", "?", " Fog at Dawn ", "パンを食べます 🙂", STORY[:70], STORY, STORY * 30, "  " * 5000 + STORY * 9]
PROMPTS = {"query": "Find: ", "document": "Text: "}


def error(model, reference, texts=TEXTS, **options):
    found, expected = model.embed(texts, **options), reference.encode(texts, **options)
    assert found.shape == expected.shape and found.dtype == np.float32
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def pair(source, folder, **options):
    exported = etkit.export(model=source, output=folder / "b", **{"quantize": "none"} | options)
    return etkit.load(exported), SentenceTransformer(str(source), device="cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    head = [modules.Pooling(64), modules.Dense(64, 32), modules.Normalize()]
    return standin_tasks.embedder(tmp_path_factory.mktemp("embedder") / "m", "bert", head, prompts=PROMPTS)


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    return etkit.export(model=source, output=tmp_path_factory.mktemp("b") / "b", quantize="none")


@pytest.fixture
def own(source, tmp_path):
    return shutil.copytree(source, tmp_path / "m")


@quick
@pytest.mark.parametrize("model_type", standin_tasks.EMBEDDERS)
def test_each_kind_of_transformer(model_type, tmp_path):
    """Long enough for attention to go head by head, and for several of a sliding window."""
    source = standin_tasks.embedder(tmp_path / "m", model_type, [modules.Pooling(64)], longest=200)
    texts = [text for text in TEXTS if text]  # MPNet takes this tokenizer's first token for padding
    assert error(*pair(source, tmp_path), texts) <= 1e-4


@quick
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_and_named_prompts(include_prompt, tmp_path):
    head = [
        modules.Pooling(64, modules.Pooling.POOLING_MODES, include_prompt=include_prompt),
        modules.Dropout(),
        modules.Dense(384, 64, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(64, 64, activation_function=None, use_residual=True),
        modules.LayerNorm(64),
        modules.Normalize(),
    ]
    options = {"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": 40}
    model, reference = pair(standin_tasks.embedder(tmp_path / "m", "bert", head, **options), tmp_path)
    for chosen in ({}, {"prompt_name": "query"}, {"prompt": ""}, {"prompt": "Say: "}):
        assert error(model, reference, TEXTS[3:], **chosen) <= 1e-4


@quick
def test_a_decoder_whose_texts_go_through_its_chat_template(tmp_path):
    head = [modules.Pooling(64, "lasttoken"), modules.Normalize()]
    model, reference = pair(
        standin_tasks.embedder(tmp_path / "m", "qwen3", head, is_chat=True, prompts=PROMPTS), tmp_path
    )
    assert max(error(model, reference), error(model, reference, prompt_name="query")) <= 1e-4
    assert model.manifest.device.prompt["turns"]["query"]["after_text"] == "<eos>\n"


@quick
def test_older_files(own, tmp_path):
    """The transformer in a folder of its own, a flag for each pooling, and lower case."""
    inner = own / "0_Transformer"
    inner.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (own / name).rename(inner / name)
    (own / "sentence_bert_config.json").unlink()
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    (own / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 64, "pooling_mode_max_tokens": true}')
    entries = json.loads((own / "modules.json").read_text())
    (own / "modules.json").write_text(json.dumps([entries[0] | {"path": inner.name}, *entries[1:]]))
    model, reference = pair(own, tmp_path)
    assert error(model, reference) <= 1e-4 and model.manifest.limits.context == 20


@quick
def test_a_loaded_embedder_with_a_lora(source, tmp_path):
    torch.manual_seed(0)
    loaded = SentenceTransformer(str(source), device="cpu")
    loaded.add_adapter(peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    exported = etkit.export(model=loaded, output=tmp_path / "b", quantize="none")
    assert error(etkit.load(exported), loaded) <= 1e-4 and etkit.verify(exported, loaded).passed
    assert not etkit.verify(exported, source).passed


@quick
@pytest.mark.parametrize(
    "options",
    [{"quantize": "int8"}, {"quantize": "int4"}, {"backend": "pt2"}, {"backend": "pt2", "dtype": "bfloat16"}],
    ids=str,
)
def test_every_scheme(options, source, tmp_path):
    model, reference = pair(source, tmp_path, **options)
    assert error(model, reference) <= {"float32": 1e-4, "int4": 0.3}.get(model.manifest.precision, 0.05)


@quick
def test_a_shorter_context_cuts_and_a_default_one_refuses(source, tmp_path):
    model, reference = pair(source, tmp_path, context=16)
    reference.max_seq_length = 16
    assert error(model, reference) <= 1e-4
    cli("export", "--model", source, "-o", tmp_path / "c", "--context", 99).assert_error(2, "99", "48")
    with mock.patch.object(embedding.Embedder, "context", 16):
        model = etkit.load(etkit.export(model=source, output=tmp_path / "d", quantize="none"))
    with pytest.raises(etkit.UsageError, match="more than the 16 tokens"):
        model.embed([STORY])


@quick
def test_padding_changes_nothing(folder):
    forward = app_loops.method(folder / "model.pte", "forward")

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(strategies.lists(strategies.integers(0, 699), min_size=2, max_size=48), strategies.data())
    def check(tokens, data):
        ids, length = torch.tensor([tokens]), data.draw(strategies.integers(1, len(tokens) - 1))
        mask = (torch.arange(len(tokens)) < length).long()[None]
        assert torch.allclose(forward(ids, mask), forward(ids[:, :length], mask[:, :length]), atol=1e-5)

    check()


def in_the_trace(layer):
    trace = embedding.trace

    def faulty(function, types, sizes, model):
        with model.get_submodule(layer).register_forward_hook(lambda module, args, output: output * 1.03):
            return trace(function, types, sizes, model)

    return mock.patch.object(embedding, "trace", faulty)


def in_the_lowering():
    weights = attention._weights

    def heavier(method, *args, **options):
        return nodes.binary(method, "Multiply", weights(method, *args, **options), 1.03)

    return mock.patch.object(attention, "_weights", heavier)


FAULTS = {
    "layer": lambda: in_the_trace("encoder.layer.0.intermediate.dense"),
    "dense": lambda: in_the_trace("sentence_head.layers.0.linear"),
    "pooling": lambda: mock.patch.object(pooling, "_modes", lambda config: ["weightedmean"]),
    "lowering": in_the_lowering,
}


@quick
@pytest.mark.parametrize("scheme", ["none", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_export(fault, scheme, source, tmp_path):
    with FAULTS[fault](), pytest.raises(etkit.CheckError, match="not faithful"):
        etkit.export(model=source, output=tmp_path / "b", quantize=scheme)


def with_module(folder, **fields):
    entries = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*entries[:-1], entries[-1] | fields]))


@quick
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda folder: with_module(folder, type="sentence_transformers.models.LSTM"), "LSTM"),
        (lambda folder: with_module(folder, type="mine.Normalize"), "mine.Normalize"),
        (lambda folder: with_module(folder, path="../elsewhere"), "outside"),
        (lambda folder: (folder / "modules.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "2_Dense"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), "1_Pooling/config.json"),
        (lambda folder: edit_json(folder / "1_Pooling/config.json", pooling_mode="median"), "median"),
        (lambda folder: edit_json(folder / "2_Dense/config.json", activation_function="os.system"), "os.system"),
        (
            lambda folder: edit_json(folder / "sentence_bert_config.json", processing_kwargs={"text": {"a": 1}}),
            "processing",
        ),
        (lambda folder: edit_json(folder / "config_sentence_transformers.json", model_type="SparseEncoder"), "Sparse"),
    ],
)
def test_what_etkit_does_not_know_is_refused(change, word, own, tmp_path):
    change(own)
    cli("export", "--model", own, "-o", tmp_path / "b").assert_error(1, word)


@quick
def test_the_command_line(folder, tmp_path):
    texts, file = ["fog", "", "a\N{LINE SEPARATOR}b"], tmp_path / "lines.txt"
    file.write_bytes(("\N{BYTE ORDER MARK}" + "\r\n".join([*texts, "", ""])).encode())
    expected = etkit.load(folder).embed(texts, "query")
    assert np.array_equal(np.float32(cli("embed", folder, *texts, "--prompt-name", "query").json()), expected)
    for name, read in {"a.npy": np.load, "a.json": lambda path: np.float32(json.loads(path.read_text()))}.items():
        assert cli("embed", folder, "--file", file, "--prompt-name", "query", "-o", tmp_path / name).status == 0
        assert np.array_equal(read(tmp_path / name), expected)
    cli("embed", folder, "x", "-o", tmp_path / "a.npy").assert_error(2, "exists", "--force")
    cli("embed", folder, "x", "-o", tmp_path / "a.npy", "--force", "--prompt-name", "qeury").assert_error(2, "'query'")
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected) and len(list(tmp_path.iterdir())) == 3
    cli("embed", folder, "x", "-o", tmp_path / "a.csv").assert_error(2, ".npy")
    cli("embed", folder).assert_error(2, "no text")
    for verb in (["generate", "--prompt", "Hi"], ["chat"], ["transcribe", file]):
        cli(verb[0], folder, *verb[1:]).assert_error(2, "text embedder", "etkit embed")


@quick
def test_the_python_api(folder):
    model = etkit.load(folder)
    assert model.embed("fog").shape == (1, 32) and model.embed([]).shape == (0, 32)
    assert np.array_equal(model.embed(f"entry {n}" for n in range(70))[69], model.embed(["entry 69"])[0])
    for texts, words in {None: "NoneType", (1,): "int", b"fog": "int", "\ud800": "Unicode"}.items():
        with pytest.raises(etkit.UsageError, match=words):
            model.embed(texts)
    with pytest.raises(etkit.UsageError, match=r"model\.embed\(\)"):
        model.generate(input_ids=[[1]])


@quick
def test_verify_inspect_and_bench(folder, source, standin, tmp_path):
    (tmp_path / "a.txt").write_text("one <line>\n\nanother\n")
    report = tmp_path / "report.html"
    verdict = cli(
        "verify", folder, "--model", source, "--text", tmp_path / "a.txt", "--report", report, "--json"
    ).json()
    assert verdict["passed"] and [case["name"] for case in verdict["cases"]] == ["line 1", "line 3"]
    assert "one &lt;line&gt;" in report.read_text()
    assert cli("verify", folder, "--model", source).out.startswith("Passed.")
    cli("verify", folder, "--model", standin("llama3")).assert_error(2, "language model", "text embedder")
    assert cli("inspect", folder, "--json").json()["model.pte"]["problems"] == []
    assert (
        cli("bench", folder, "--runs", 1, "--profile", "--json").json()["texts_of_16_tokens_per_second"]["median"] > 0
    )


@quick
def test_react_natives_schema(folder):
    one, length = {"kind": "constant", "value": 1}, {"kind": "range", "range": {"min": 1, "max": 48, "step": 1}}
    lengths = [{"paramSide": "input", "tensorIdx": number, "dimIdx": 1} for number in (0, 1)]
    assert app_loops.schema(folder)["forward"] == {
        "inputs": [{"kind": "Tensor", "dtype": "int64", "shape": [one, length]}] * 2,
        "outputs": [{"kind": "Tensor", "dtype": "float32", "shape": [one, {"kind": "constant", "value": 32}]}],
        "runtimeConstraints": [{"kind": "equality", "dims": lengths}],
    }


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "none"),
        ("sentence-transformers/all-MiniLM-L6-v2", "int8"),
        ("sentence-transformers/all-mpnet-base-v2", "int8"),
        ("intfloat/e5-small-v2", "int8"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "none"),
    ],
)
def test_real_embedders_in_python_and_as_an_app_calls_them(name, scheme, bundle):
    folder, tolerance = bundle(name, quantize=scheme), {"none": 1e-4, "int8": 0.05}[scheme]
    reference, facts = SentenceTransformer(name, device="cpu"), json.loads((folder / "etkit.json").read_text())
    assert error(etkit.load(folder), reference) <= tolerance
    prompt, context = facts["device"]["prompt"], facts["limits"]["context"]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / facts["device"]["tokenizer"]["file"]))
    forward, pieces = app_loops.method(folder / "model.pte", "forward"), prompt["turns"][""]
    for text in (STORY[:70], STORY * 30):
        ids, closing = (
            tokenizer.encode(pieces["before_text"] + text + pieces["after_text"]).ids,
            prompt["closing_tokens"][""],
        )
        ids = torch.tensor([ids[:-closing][: context - closing] + ids[-closing:]])
        found, expected = forward(ids, torch.ones_like(ids))[0].numpy(), reference.encode(text)
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def test_utf16_without_its_mark_is_refused(folder, tmp_path):
    (tmp_path / "a.txt").write_bytes("one\ntwo\n".encode("utf-16-le"))
    cli("embed", folder, "--file", tmp_path / "a.txt").assert_error(2, "UTF-8")
