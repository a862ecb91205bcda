"""Compile a stateful pt2 text bundle with AOTInductor, and compare its greedy tokens with transformers'.

python scripts/aoti.py BUNDLE CHECKPOINT
"""

import sys
import tempfile

import torch
import transformers


def main(bundle: str, checkpoint: str) -> None:
    program = torch.export.load(f"{bundle}/model.pt2")
    with tempfile.TemporaryDirectory() as scratch:
        package = torch._inductor.aoti_compile_and_package(program, package_path=f"{scratch}/compiled.pt2")
        compiled = torch._inductor.aoti_load_package(package)
    prompt = transformers.AutoTokenizer.from_pretrained(bundle)("The old bridge was", return_tensors="pt").input_ids
    ids, new = prompt, prompt
    for _ in range(32):  # after the prompt, each call has one token: the rest is in the cache
        new = compiled(new, torch.arange(ids.shape[1] - new.shape[1], ids.shape[1])).argmax(-1)
        ids = torch.cat([ids, new], dim=1)
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = original.generate(prompt, max_new_tokens=32, do_sample=False, eos_token_id=-1)
    if not torch.equal(ids, expected):
        sys.exit(f"Different tokens:\n{ids}\n{expected}")
    print("The compiled model gives generate()'s 32 tokens.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
