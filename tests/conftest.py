import functools
import os
import shutil

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel

import pytest
import standins
import torch
import transformers
from standin_shapes import EXPORT_OPTIONS, TINY

import etkit

CHUNK, CONTEXT = 16, 256
WITH_PICTURES = [name for name, fields in TINY.items() if "vision_config" in fields]
WITH_ENCODERS = [name for name, fields in TINY.items() if any(key.endswith("_config") for key in fields)]


@pytest.fixture(autouse=True)
def quick_tests_download_nothing(request, monkeypatch):
    if request.node.get_closest_marker("quick"):
        monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *args, **kwargs: pytest.fail("It asks the hub."))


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
        small = {} if "/" in name else {"chunk": CHUNK, "context": CONTEXT} | EXPORT_OPTIONS.get(name, {})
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
        loader = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
        return loader.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")

    return load


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """The folder that holds every language's app code to transformers."""
    import app_vectors

    return app_vectors.write(tmp_path_factory.mktemp("vectors"))


@pytest.fixture
def own_bundle(bundle, tmp_path):
    return shutil.copytree(bundle("llama3"), tmp_path / "bundle")
