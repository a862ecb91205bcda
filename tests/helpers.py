import contextlib
import io
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import av
import numpy as np
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import load_video

from etkit.backends.xnnpack.program import write_file
from etkit.checkpoint.weights import attach, readers_of
from etkit.cli.main import main
from etkit.graph.ir import TensorType
from etkit.graph.trace import trace
from etkit.inputs import synthetic
from etkit.inputs.messages import Message
from etkit.pte.native import load_program
from etkit.quantize.plan import Plan
from etkit.spec.recipe import Recipe

ROOT = Path(__file__).parent.parent
SMOLLM2, SMOLVLM, GPT2 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai-community/gpt2",
)
STORY = (
    "The ferry left at dawn with forty passengers, two cars and a crate of hens. Halfway across, the fog came down, "
    "and the captain slowed the engines until the water hardly moved. Nobody spoke. "
)


def token_ids(length, seed=0):
    """Ordinary tokens of the stand-ins' vocabularies."""
    return torch.randint(100, 690, (1, length), generator=torch.Generator().manual_seed(seed))


def media_inputs(model, count=2, text="What is this?"):
    if model.manifest.media[0].audio:
        files = model.prompter.read(audio=[synthetic.sound(n, 2.3 + n, 16000) for n in range(count)])
    else:
        files = model.prompter.read(images=[synthetic.picture(n, 90 - 40 * n, 40 + 30 * n) for n in range(count)])
    return model.prompter.chat([Message("user", text, files)])


def assert_same_generation(model, reference, inputs, steps=24, tolerance=1e-3, **options):
    """The tokens of transformers' generate(), and its logits within `tolerance` of their standard deviation."""
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False} | options
    results = []
    for generator in (model, reference):
        torch.manual_seed(3)
        results.append(generator.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True))
    ours, theirs = (torch.cat(result.logits) for result in results)
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    assert ((ours - theirs).abs().amax(-1) / theirs.std(-1)).max() <= tolerance
    return results[0].sequences


def traced(function, shapes, sizes, model=None):
    """The graph of a function of float tensors. A model's weights become lazy, as a checkpoint's are."""
    model = model or torch.nn.Module()
    attach(model, readers_of(model), torch.float32)
    return trace(function, [TensorType(shape, torch.float32) for shape in shapes], sizes, model)


def float_method(graph, folder):
    """The graph in a float32 .pte, as the runtime loads it."""
    write_file(folder / "a.pte", {"forward": graph}, Plan(Recipe(quantize="none"), [graph], [], folder))
    return load_program(folder / "a.pte").load_method("forward")


def write_video(path, frames=24, rate=6, size=(160, 96), codec="libx264", rotation=0, seed=0, coding=None, **options):
    """A pan across a picture. With `rotation` it is stored on its side, as phones store it."""
    width, height = size
    scene = np.asarray(synthetic.picture(seed, 2 * width, height))
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate, coding, pix_fmt="rgb24" if codec == "png" else "yuv420p")
        stream.width, stream.height = size[::-1] if rotation % 180 else size
        if rotation:
            stream.set_display_rotation(rotation)
        for left in (number * width // frames for number in range(frames)):
            pixels = np.rot90(scene[:, left : left + width], -rotation // 90).copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def templated(folder, *parts, **options):
    """A turn as the processor in `folder` makes it, from the files themselves, with nothing of etkit's."""
    content = [{"type": kind, kind: str(value) if isinstance(value, Path) else value} for kind, value in parts]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    with mock.patch.object(transformers.BaseVideoProcessor, "fetch_videos", _fetch_videos):
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True,
            return_tensors="pt", processor_kwargs=options,
        )  # fmt: skip


def _fetch_videos(processor, files, sample_indices_fn):
    """transformers' own reader for PyAV, in place of its default, which needs another package."""
    videos = [load_video(file, backend="pyav", sample_indices_fn=sample_indices_fn) for file in files]
    return [list(column) for column in zip(*videos, strict=True)]


def write_sound(path, seconds, seed=0):
    soundfile.write(path, synthetic.sound(seed, seconds, 16000), 16000, "FLOAT")
    return path


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_error(self, status, *words):
        """Two lines, the cause and the remedy, and nothing on stdout."""
        message = self.err[self.err.index("Error: ") :]
        assert (self.status, self.out, len(message.splitlines())) == (status, "", 2), self.err
        assert "Traceback" not in self.err and "--debug" not in message
        assert all(word in message for word in words), message


def cli(*args, stdin=""):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.multiple(sys, argv=["etkit", *map(str, args)], stdin=io.StringIO(stdin)),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            return Outcome(end.code, out.getvalue(), err.getvalue())


def python(*args, **options):
    child = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, check=False, **options)
    return Outcome(child.returncode, child.stdout, child.stderr)


def stock_text(runner, prompt, limit):
    from executorch.extension.llm.runner import GenerationConfig

    pieces = []
    runner.generate(prompt, GenerationConfig(echo=False, temperature=0, max_new_tokens=limit), pieces.append)
    return "".join(pieces)


def stock_runner(folder, kind="TextLLMRunner"):
    from etkit.pte.native import runtime
    from etkit.spec.manifest import read_manifest

    runtime()
    from executorch.extension.llm import runner

    return getattr(runner, kind)(str(folder / "model.pte"), str(folder / read_manifest(folder).device.tokenizer.file))


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def with_weights(source, folder, change):
    """A copy of a checkpoint, whose weights are what `change` makes of them."""
    file = shutil.copytree(source, folder) / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})
    return folder
