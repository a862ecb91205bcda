"""Write a checkpoint with a real architecture's classes and random weights.

python scripts/standins.py voxtral FOLDER            # tiny, as the tests use it
python scripts/standins.py voxtral FOLDER --full     # the published shapes: 9.4 GB in bfloat16
python scripts/standins.py voxtral FOLDER --whisper  # a tiny decoder behind whisper-tiny's real encoder
"""

import argparse
import json
import re
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from standin_processors import make_processor
from standin_shapes import FULL, TINY
from torch import Tensor

from etkit.capture import families

_NORMS_THAT_ADD_ONE = {"GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm"}
_SHARD_BYTES = 2_000_000_000
# The tensor names of mistralai/Voxtral-Mini-3B-2507 are older than today's classes.
_PUBLISHED_VOXTRAL_NAMES = {
    "^model.language_model": "language_model.model",
    "^lm_head": "language_model.lm_head",
    r"^model\.": "",
}


def write(name: str, folder: Path, full: bool = False, whisper: bool = False, **overrides: Any) -> Path:
    """The stand-in `name` of standin_shapes.py; `overrides` replace fields of its config."""
    fields = (FULL if full else TINY)[name] | overrides
    if whisper:
        encoder = {
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_hidden_layers": 4,
            "num_attention_heads": 6,
            "num_mel_bins": 80,
        }
        fields["audio_config"] = fields["audio_config"] | encoder
    config = transformers.AutoConfig.for_model(**fields)
    folder.mkdir(parents=True, exist_ok=True)
    processor = make_processor(config, folder)
    processor.save_pretrained(folder)
    is_multimodal = isinstance(processor, transformers.ProcessorMixin)
    with torch.device("meta"):
        model = getattr(transformers, families.find(config.model_type).auto_class).from_config(config)
    dtype = torch.bfloat16 if full else torch.float32
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)
    tokenizer = processor.tokenizer if is_multimodal else processor
    transformers.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id
    ).save_pretrained(folder)
    _write_weights(folder, model, tokenizer, _whisper_encoder() if whisper else {}, dtype, full)
    return folder


def _write_weights(
    folder: Path, model: Any, tokenizer: Any, given: dict[str, Tensor], dtype: torch.dtype, full: bool
) -> None:
    tensors = model.state_dict(keep_vars=True)
    shards: list[list[str]] = [[]]
    for name in {id(tensor): name for name, tensor in reversed(tensors.items())}.values():  # tied weights once
        if sum(tensors[other].numel() for other in shards[-1]) * dtype.itemsize > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    head, index = model.get_output_embeddings().weight, {}
    for number, names in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard = {}
        for name in names:
            weight = given[name] if name in given else random_weight(name, tensors[name], full)
            if type(model.get_submodule(name.rpartition(".")[0])).__name__ in _NORMS_THAT_ADD_ONE:
                weight -= 1
            if tensors[name] is head:
                weight[_unspeakable(model.config, tokenizer)] *= 0.01
            for old, new in _PUBLISHED_VOXTRAL_NAMES.items() if model.config.model_type == "voxtral" else ():
                name = re.sub(old, new, name)
            shard[name], index[name] = weight.to(dtype if weight.is_floating_point() else weight.dtype), file
        save_file(shard, folder / file, {"format": "pt"})
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def random_weight(name: str, like: Tensor, full: bool) -> Tensor:
    """Default initialization hides bugs: here every weight, norm and bias differs, and is large enough to matter."""
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    # A deep random network is chaotic unless, as in a trained one, attention is soft and each layer adds little.
    gain = 0.1 if full and re.search(r"(o_proj|out_proj|down_proj|fc2|w2|q_proj)\.|q_norm|post_\w+norm", name) else 1
    if name.endswith(("_min", "_max")):  # the limits of a clipped layer, which in a tiny model have to bite
        return (values * 0.1 + (8 if full else 2.5)) * (1 if name.endswith("_max") else -1)
    if like.dim() < 2:
        return gain * (values * 0.1 + (0 if name.endswith(("bias", "running_mean", "A_log")) else 1))
    if ("embed" in name and like.dim() == 2) or name.endswith("embedding_table"):
        return values.mul_(0.04 if full else 0.12)
    gain *= 0.2 if "linear_attn.out_proj" in name else 1  # its normalized output magnifies any rounding
    is_stack = like.dim() == 3 and "conv" not in name  # of experts
    return values.mul_(gain * (like.shape[2] if is_stack else like[0].numel()) ** -0.5)


def randomize(model: Any, tokenizer: Any) -> None:
    """Give a new model such matrices. Its vectors, whose first values differ by architecture, are moved from those."""
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() < 2:
            tensor += 0.1 * torch.randn_like(tensor) * torch.where(tensor == 0, 1, tensor)
        elif tensor.is_floating_point() and name in parameters:
            tensor.copy_(random_weight(name, tensor, False))
    if head := model.get_output_embeddings():
        head.weight.data[_unspeakable(model.config, tokenizer)] *= 0.01


def _unspeakable(config: Any, tokenizer: Any) -> list[int]:
    """Tokens that a random model is kept from choosing: special ones, and parts of characters."""
    size = config.get_text_config().vocab_size
    texts = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))], skip_special_tokens=True)
    return [
        token
        for token in range(size)
        if token >= len(texts) or not texts[token] or "\N{REPLACEMENT CHARACTER}" in texts[token]
    ]


def _whisper_encoder() -> dict[str, Tensor]:
    weights = load_file(transformers.utils.cached_file("openai/whisper-tiny", "model.safetensors"))
    return {name.replace("model.encoder", "model.audio_tower"): weight for name, weight in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=sorted({*TINY, *FULL}))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--full", action="store_true", help=f"published shapes, for: {', '.join(FULL)}")
    parser.add_argument("--whisper", action="store_true")
    args = parser.parse_args()
    write(args.name, args.folder, args.full, args.whisper)


if __name__ == "__main__":
    main()
