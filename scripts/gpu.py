"""Run pt2 programs of stand-ins on a GPU, as they are and through AOTInductor, against transformers' logits.

python scripts/gpu.py write FOLDER          # where etkit is installed
python scripts/gpu.py run FOLDER [DEVICE]   # needs only torch
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

_NAMES = ["llama", "gemma2", "bloom", "deepseek_v3", "granitemoe", "mamba2"]
_CHUNK, _PROMPT, _LENGTH, _TOLERANCE = 16, 43, 55, 1e-3
_CALLS = [*torch.arange(_PROMPT).split(_CHUNK), *torch.arange(_PROMPT, _LENGTH).split(1)]


def write(folder: Path) -> None:
    from architectures import write_checkpoint

    import etkit

    ids = torch.randint(100, 690, (1, _LENGTH), generator=torch.Generator().manual_seed(0))
    for name in _NAMES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            logits = write_checkpoint(name, Path(scratch))(input_ids=ids, use_cache=False).logits[0]
            for stateless in (False, True):
                options: dict[str, Any] = {"backend": "pt2", "stateless": stateless, "chunk": _CHUNK, "context": 128}
                bundle = etkit.export(model=scratch, output=folder / f"{name}{'-stateless' * stateless}", **options)
                torch.save((ids, logits), bundle / "expected.pt")


def largest_error(model: Any, states: list[torch.Tensor], bundle: Path, device: str) -> float:
    ids, expected = torch.load(bundle / "expected.pt")
    largest = 0.0
    for positions in _CALLS:
        result = model(ids[:, positions].to(device), positions.to(device), *states)
        logits, *states = result if states else [result]
        wanted = expected[positions[-1]]
        largest = max(largest, float((logits[0, 0, : len(wanted)].cpu() - wanted).abs().max() / wanted.std()))
    return largest


def run(folder: Path, device: str = "cuda") -> None:
    errors = []
    for bundle in sorted(folder.iterdir()):
        program = move_to_device_pass(torch.export.load(bundle / "model.pt2"), device)
        inputs = [tensor.to(device) for tensor in program.example_inputs[0]]
        program.example_inputs = tuple(inputs), {}
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            package = torch._inductor.aoti_compile_and_package(program, package_path=f"{scratch}/compiled.pt2")
            forms = program.module(), torch._inductor.aoti_load_package(package)
            errors += [largest_error(model, inputs[2:], bundle, device) for model in forms]
        print(f"{bundle.name}: {errors[-2]:.0e} as it is, {errors[-1]:.0e} compiled", flush=True)
    sys.exit(not all(error <= _TOLERANCE for error in errors))


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("write", "run"):
        sys.exit(__doc__)
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        run(Path(sys.argv[2]), *sys.argv[3:])
