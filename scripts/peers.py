"""Export a SmolLM2 with each peer, once: the results and their times are kept for compare.py.

python scripts/peers.py FOLDER --optimum-python PEER_ENV/bin/python --llama-cpp LLAMA_CPP_CHECKOUT [--model ORG/NAME]
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from measuring import measured
from torch import Tensor

from etkit.pte.native import load_program, runtime
from etkit.pte.schema import installed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2048


@functools.cache
def load_kernels() -> None:
    """The runtime, with the quantized kernels that the peers' files need and etkit's don't."""
    runtime()
    torch.ops.load_library(installed("kernels/quantized/*quantized_ops_aot_lib.*"))


def peer_method(path: Path) -> tuple[Callable[[Tensor, int], Tensor], int]:
    """Anyone's `forward`, as a function from ids and their start to the last logits; and the most ids that it takes."""
    load_kernels()
    program = load_program(path)
    method, meta = program.load_method("forward"), program.method_meta("forward")
    takes_all_positions = meta.input_tensor_meta(1).sizes()[0] > 1

    def call(ids: Tensor, start: int) -> Tensor:
        logits = method.call([ids, torch.arange(start, start + (ids.shape[1] if takes_all_positions else 1))])[0]
        return logits.flatten(0, -2)[-1]

    return call, meta.input_tensor_meta(0).sizes()[1]


def optimum(folder: Path, model: str, python: Path) -> dict[str, float]:
    options = "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache"
    command = [python.with_name("optimum-cli"), "export", "executorch", "--model", model, *options.split()]
    return measured(
        [*command, "--qlinear", "8da4w", "--qembedding", "8w", "--max_seq_len", CONTEXT, "--output_dir", folder]
    )


def export_llm(folder: Path, source: Path) -> dict[str, float]:
    from executorch.examples.models.qwen3 import convert_weights  # SmolLM2's tensors have the same names

    config = json.loads((source / "config.json").read_bytes())
    names = {
        "dim": "hidden_size", "hidden_dim": "intermediate_size", "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads", "n_layers": "num_hidden_layers", "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta", "vocab_size": "vocab_size",
    }  # fmt: skip
    (folder / "params.json").write_text(json.dumps({a: config[b] for a, b in names.items()} | {"use_hf_rope": True}))
    convert_weights(str(source), str(folder / "weights.pth"))
    settings = f"""base.model_class=smollm2 base.checkpoint=weights.pth base.params=params.json model.use_kv_cache=True
        model.use_sdpa_with_kv_cache=True model.dtype_override=fp32 backend.xnnpack.enabled=True
        backend.xnnpack.extended_ops=True quantization.qmode=8da4w quantization.group_size=32
        quantization.embedding_quantize='8,0' export.max_seq_length=128 export.max_context_length={CONTEXT}
        export.output_name=model.pte"""
    command = [sys.executable, "-m", "executorch.extension.llm.export.export_llm"]
    return measured([*command, *(f"++{setting}" for setting in settings.split())], cwd=folder)


def llama_cpp(folder: Path, source: Path, checkout: Path, scheme: str = "Q4_0") -> dict[str, float]:
    convert = measured([sys.executable, checkout / "convert_hf_to_gguf.py", source, "--outfile", folder / "full.gguf"])
    quantize = measured([checkout / "build/bin/llama-quantize", folder / "full.gguf", folder / "model.gguf", scheme])
    return convert | {"seconds": convert["seconds"] + quantize["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--optimum-python", type=Path, help="the Python of an environment with the `peer` group")
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp checkout, built natively into build/")
    args = parser.parse_args()
    source = Path(
        snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    )
    jobs = {
        "optimum": args.optimum_python and (lambda folder: optimum(folder, args.model, args.optimum_python)),
        "llama.cpp": args.llama_cpp and (lambda folder: llama_cpp(folder, source, args.llama_cpp)),
        "export_llm": lambda folder: export_llm(folder, source),
    }
    for name, job in jobs.items():
        record = args.folder.resolve() / name / "export.json"
        if job and not record.exists():
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(job(record.parent)))


if __name__ == "__main__":
    main()
