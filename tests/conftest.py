import functools
import os
import shutil

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel

import pytest
import standins
import torch
import transformers

import etkit

CHUNK, CONTEXT = 16, 256
_OPTIONS = {
    "qwen3-vl": {"image_size": (64, 96)},
    "voxtral": {"context": 2048},
    "granite-speech": {"context": 512, "clip_seconds": 6},
}


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in standin_shapes.py."""
    return functools.cache(
        lambda name, **fields: standins.write(name, tmp_path_factory.mktemp("model") / name, **fields)
    )


@pytest.fixture(scope="session")
def bundle(standin, tmp_path_factory):
    """A stand-in's bundle, or a hub model's. It is shared: copy it before changing it."""

    @functools.cache
    def export(name, **options):
        small = {} if "/" in name else {"chunk": CHUNK, "context": CONTEXT} | _OPTIONS.get(name, {})
        output = tmp_path_factory.mktemp("bundle") / "bundle"
        return etkit.export(
            model=name if "/" in name else standin(name), output=output, **small | {"quantize": "none"} | options
        )

    return export


@pytest.fixture(scope="session")
def original(standin):
    """A model as transformers itself loads it, with nothing of etkit's."""

    @functools.lru_cache(maxsize=2)
    def load(name):
        source = name if "/" in str(name) else standin(name)
        is_multimodal = bool(transformers.AutoConfig.from_pretrained(source).sub_configs)
        loader = transformers.AutoModelForMultimodalLM if is_multimodal else transformers.AutoModelForCausalLM
        return loader.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")

    return load


@pytest.fixture
def own_bundle(bundle, tmp_path):
    return shutil.copytree(bundle("llama3"), tmp_path / "bundle")
