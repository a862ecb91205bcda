"""Check that optimum-executorch's classes generate from a bundle what etkit does.

python scripts/interop.py PEER_ENV/bin/python BUNDLE

The bundle is a text one, or an audio one. Their classes don't chunk, so prompt and reply have to fit one call.
"""

import subprocess
import sys
import tempfile

import torch

import etkit
from etkit.inputs import synthetic
from etkit.inputs.messages import Message

_TOKENS = 12
_PEER = """
import sys, torch, transformers, types
from executorch.extension.llm.custom_ops import custom_ops
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from optimum.executorch import ExecuTorchModelForCausalLM, ExecuTorchModelForMultiModalToText
bundle, inputs, count = sys.argv[1], torch.load(sys.argv[2]), int(sys.argv[3])
parts = {"model": _load_for_executorch(bundle + "/model.pte")}, transformers.PreTrainedConfig()
prompt = inputs["input_ids"]
limit = prompt.shape[1] + count
if "input_features" in inputs:
    model = ExecuTorchModelForMultiModalToText(*parts)
    model.tokenizer = types.SimpleNamespace(decode=lambda ids: "")  # it prints each token
    ids = model.generate(prompt, echo=True, max_seq_len=limit, multimodal_features=inputs["input_features"])
else:
    ids = ExecuTorchModelForCausalLM(*parts).generate(prompt[0].tolist(), max_seq_len=limit)
torch.save([int(token) for token in ids], sys.argv[2])
"""


def main(python: str, bundle: str) -> None:
    model = etkit.load(bundle)
    media = model.prompter.read(audio=[synthetic.sound(0, 4, 16000)] if model.manifest.media else [])
    inputs = model.prompter.chat([Message("user", "What is a lighthouse for?", media)])
    with tempfile.NamedTemporaryFile() as file:
        torch.save(inputs, file.name)
        subprocess.run([python, "-c", _PEER, bundle, file.name, str(_TOKENS)], check=True)
        theirs = torch.load(file.name)
    ours = model.reply(inputs, max_new_tokens=_TOKENS).token_ids
    if theirs != ours:
        sys.exit(f"Different tokens:\n{theirs}\n{ours}")
    print(f"optimum-executorch gives the same {len(ours)} tokens.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
