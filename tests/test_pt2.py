"""The pt2 backend."""

import shutil
import zipfile

import pytest
import torch
from helpers import GPT2, ROOT, assert_same_generation, media_inputs, python, token_ids
from safetensors.torch import load_file, save_file

import etkit

ONLY_TORCH = """
import sys, torch
sys.modules["etkit"] = sys.modules["transformers"] = sys.modules["executorch"] = None
for path in sys.argv[1:]:
    program = torch.export.load(path)
    assert all(node.target.namespace == "aten" for node in program.graph.nodes if hasattr(node.target, "namespace"))
    assert not any(tensor.is_meta for tensor in [*program.state_dict.values(), *program.constants.values()])
    first, _, *states = program.example_inputs[0]
    decomposed = program.run_decompositions()
    assert bool(decomposed.graph_signature.buffers_to_mutate) != bool(states)
    for length in (1, 7):
        results = [p.module()(first[:, :length] + 1, torch.arange(length), *states) for p in (program, decomposed)]
        logits = [result[0] if states else result for result in results]
        assert logits[0].isfinite().all() and logits[0].shape[:2] == (1, 1)
        torch.testing.assert_close(*logits, atol=0.1 if logits[0].dtype == torch.float16 else 1e-3, rtol=1e-3)
print("ran")
"""


@pytest.mark.parametrize("name", ["smollm3", "gemma2", "voxtral", "lfm2", GPT2])
def test_programs_with_and_without_state(name, bundle, standin, original):
    folders = [bundle(name, backend="pt2", stateless=stateless) for stateless in (False, True)]
    for folder in folders:
        model = etkit.load(folder)
        assert_same_generation(
            model, original(name), media_inputs(model) if model.manifest.media else {"input_ids": token_ids(43)}
        )
        assert etkit.verify(folder, None if name == GPT2 else standin(name)).failures() == []
    outcome = python("-c", ONLY_TORCH, *(folder / "model.pt2" for folder in folders))
    assert outcome.out == "ran\n", outcome.err[-3000:]


def test_one_layer_of_gpt2_in_float16(tmp_path):
    import transformers

    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(GPT2, n_layer=1),
        transformers.AutoTokenizer.from_pretrained(GPT2),
    )
    options = {"model": model, "processor": tokenizer, "backend": "pt2", "dtype": "float16", "context": 160}
    folders = [
        etkit.export(output=tmp_path / str(stateless), stateless=stateless, **options) for stateless in (False, True)
    ]
    assert all(etkit.verify(folder, model).passed for folder in folders)
    outcome = python("-c", ONLY_TORCH, *(folder / "model.pt2" for folder in folders))
    assert outcome.out == "ran\n", outcome.err[-3000:]


def test_overflow_in_half_precision_is_refused(standin, tmp_path):
    """The residual stream grows past 65,504, as Gemma 3's does."""
    folder = shutil.copytree(standin("qwen3"), tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(etkit.CheckError, match=r"(?s)not finite.*bfloat16"):
        etkit.export(model=folder, output=tmp_path / "b", backend="pt2", dtype="float16", context=128)
    model = etkit.load(etkit.export(model=folder, output=tmp_path / "b", backend="pt2", dtype="bfloat16", context=128))
    assert model.programs["forward"](token_ids(5), torch.arange(5)).isfinite().all()


def test_no_path_is_in_a_program(bundle):
    with zipfile.ZipFile(bundle("smollm3", backend="pt2", stateless=False) / "model.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist())) + " ".join(archive.namelist()).encode()
    assert str(ROOT).encode() not in contents and b"site-packages" not in contents and b"pytest" not in contents


def test_load_never_fetches():
    with pytest.raises(etkit.BundleError, match="not a folder"):
        etkit.load(GPT2)


def test_the_delta_rule_is_refused(bundle):
    with pytest.raises(etkit.UnsupportedError, match="recurrence"):
        bundle("qwen3.5", backend="pt2")
