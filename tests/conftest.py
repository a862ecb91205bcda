import functools
import gc
import hashlib
import os
import shutil

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel

import pytest
import standins
import torch
import transformers
from filelock import FileLock
from standin_shapes import EXPORT_OPTIONS, TINY

import etkit
from etkit.pte.native import runtime

CHUNK, CONTEXT = 16, 256
WITH_PICTURES = [name for name, fields in TINY.items() if "vision_config" in fields]
WITH_ENCODERS = [name for name, fields in TINY.items() if any(key.endswith("_config") for key in fields)]


@pytest.fixture(autouse=True)
def quick_tests_download_nothing(request, monkeypatch):
    if request.node.get_closest_marker("quick"):
        monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *args, **kwargs: pytest.fail("It asks the hub."))


@pytest.fixture(scope="session", autouse=True)
def share_the_cores():
    runtime()._unsafe_reset_threadpool(1)  # the programs that tests start have the whole pool
    # The libraries' millions of objects would be searched for garbage after every check.
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """The folder that `write` fills, for all workers together. It is shared: copy it before changing it."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def made(name, key, write):
        place = shared / hashlib.sha256(repr((name, key)).encode()).hexdigest()[:12]
        with FileLock(place.with_suffix(".lock")):
            if not (place / "done").exists():
                shutil.rmtree(place, ignore_errors=True)
                place.mkdir()
                write(place / name)
                (place / "done").touch()
        return place / name

    return made


@pytest.fixture(scope="session")
def standin(made_once):
    """The folder of a tiny checkpoint, by its name in standin_shapes.py."""
    return lambda name, **fields: made_once(name, fields, lambda folder: standins.write(name, folder, **fields))


@pytest.fixture(scope="session")
def bundle(standin, made_once):
    """A stand-in's bundle, or a hub model's."""

    def export(name, **options):
        small = {} if "/" in name else {"chunk": CHUNK, "context": CONTEXT} | EXPORT_OPTIONS.get(name, {})
        options = small | {"quantize": "none", "model": name if "/" in name else standin(name)} | options
        return made_once("bundle", sorted(options.items()), lambda folder: etkit.export(output=folder, **options))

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
def vectors(made_once):
    """The folder that holds every language's app code to transformers."""
    import app_vectors

    return made_once("vectors", None, app_vectors.write)


@pytest.fixture
def own_bundle(bundle, tmp_path):
    return shutil.copytree(bundle("llama3"), tmp_path / "bundle")
