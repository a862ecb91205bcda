"""Run text bundles on ExecuTorch's aarch64 build under qemu-user, and compare their logits with this machine's.

python scripts/arm.py FOLDER BUNDLE...

It needs Debian's qemu-user and mmdebstrap, and uv. The first run puts an arm64 Python and its packages in FOLDER.
"""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import etkit
from etkit.inputs.messages import Message
from etkit.verification.cases import Case
from etkit.verification.compare import reference_logits, run_bundle
from etkit.verification.metrics import Errors

# Dot products and int8 matrix products, as recent phones have them. SVE and SME are slow to emulate.
_CPU = "max,sve=off,sme=off"
_CPUINFO = (
    "processor\t: 0\nFeatures\t: fp asimd fphp asimdhp asimddp i8mm\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    "CPU variant\t: 0x0\nCPU part\t: 0xd47\nCPU revision\t: 0\n\n"
)
_QUESTION, _STEPS, _LONG = "How does a lighthouse work?", 32, 1000
_ON_ARM = """
import glob, platform, sys, torch
from executorch.extension.pybindings import _C
assert platform.machine() == "aarch64"
torch.set_num_threads(1)
torch.ops.load_library(*glob.glob(sys.argv[1] + "/executorch/extension/llm/custom_ops/*aot_lib.so"))
results = []
for path, calls in torch.load(sys.argv[2]):
    module = _C._load_for_executorch(path)
    results.append(torch.cat([module.forward(call)[0][0] for call in calls]))
torch.save(results, sys.argv[2])
"""


def set_up(root: Path, site: Path) -> None:
    packages = "--include=python3,libstdc++6,libgomp1"
    subprocess.run(["mmdebstrap", "--variant=extract", "--arch=arm64", packages, "bookworm", root], check=True)
    # qemu-user shows the host's /proc/cpuinfo unless the guest's root has one, and XNNPACK chooses kernels by it.
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(_CPUINFO.replace(": 0\nF", f": {core}\nF") for core in range(2)))
    install = ["uv", "pip", "install", "--target", str(site), "--python-version", "3.11"]
    install += ["--python-platform", "aarch64-manylinux_2_28"]
    subprocess.run([*install, "numpy", f"torch=={torch.__version__.partition('+')[0]}"], check=True)
    subprocess.run([*install, "--no-deps", f"executorch=={importlib.metadata.version('executorch')}"], check=True)


def _long_question(tokenizer: Any) -> str:
    source = tokenizer.encode(Path(json.decoder.__file__).read_text(encoding="utf-8"))[:_LONG]
    return f"{tokenizer.decode(source)}\n\nWhat does this code do?"


def main(folder: Path, bundles: list[Path]) -> None:
    root, site, exchange = folder / "root", folder / "site", folder / "calls.pt"
    if not (site / "executorch").exists():
        folder.mkdir(parents=True, exist_ok=True)
        set_up(root, site)
    jobs, names, ours, originals = [], [], [], []
    for bundle in bundles:
        model = etkit.load(bundle)
        original = transformers.AutoModelForCausalLM.from_pretrained(model.manifest.source.model, dtype=torch.float32)
        for text in (_QUESTION, _long_question(model.tokenizer)):
            inputs = model.prompter.chat([Message("user", text)])
            reply = original.generate(**inputs, max_new_tokens=_STEPS, min_new_tokens=_STEPS, do_sample=False)
            run = run_bundle(model, Case("arm", inputs, _STEPS, reply[0, -_STEPS:].tolist()))
            calls = run.calls["forward"]
            jobs.append((str(bundle / "model.pte"), [list(call.inputs) for call in calls]))
            names.append(f"{bundle.name} after {inputs['input_ids'].shape[1]:,} tokens")
            ours.append(torch.cat(run.logits))
            originals.append(reference_logits(original, inputs, run.tokens, None))
    torch.save(jobs, exchange)
    python = ["qemu-aarch64", "-cpu", _CPU, "-L", root, "-E", f"PYTHONPATH={site}", root / "usr/bin/python3.11"]
    subprocess.run([*map(str, python), "-c", _ON_ARM, site, exchange], check=True)
    for case, calls, x86, original in zip(names, torch.load(exchange), ours, originals, strict=True):
        arm = calls[-len(x86) :]  # the earlier calls are the prompt's chunks
        for name, pair in {
            "Arm from x86": (arm, x86),
            "Arm from transformers": (arm, original),
            "x86 from transformers": (x86, original),
        }.items():
            figures = Errors.between(*pair).summary()
            print(f"{case}, {name}: KL {figures['kl']:.2g}, top-1 {figures['top1']:.0%}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), [*map(Path, sys.argv[2:])])
