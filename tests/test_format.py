"""Bundles and recipes that users have stored keep opening, whole. Add to this for each format, and change nothing."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest
import soundfile
from app_process import run_app
from helpers import ROOT, cli, edit_json, python
from transformers import Qwen2VLImageProcessor

import etkit
from etkit.inputs import synthetic
from etkit.spec.manifest import read_manifest
from etkit.spec.migration import FORMAT_VERSION
from etkit.spec.recipe import Recipe, read

RELEASE = "acdece9"  # it writes format 1
KINDS = {
    "text": ("llama3", {"quantize": "int4"}),
    "vision": ("qwen3-vl", {"quantize": "int8", "image_size": [64, 96]}),
    "split": ("smolvlm", {"quantize": "none", "split": True}),
    "audio": ("granite-speech", {"quantize": "int8", "clip_seconds": 6}),
    "recurrent": ("lfm2", {"quantize": "int8"}),
    "pt2": ("llava", {"backend": "pt2", "stateless": True}),
}
# By the release's own code: each bundle, and its reply to a prompt with the medium that it takes.
EXPORT = """
import json, os, sys, etkit
assert etkit.__file__.startswith(os.getcwd())
for kind, (source, options) in json.loads(sys.argv[1]).items():
    model = etkit.load(etkit.export(model=source, output=kind, context=512, chunk=64, **options))
    media = model.manifest.media
    files = {} if media is None else {"audio": ["a.wav"]} if media.audio else {"images": ["a.png"]}
    reply = model.chat().send("What is this?", **files, max_new_tokens=12)
    with open(f"{kind}.json", "w") as file:
        json.dump({"files": files, "token_ids": reply.token_ids, "text": reply.text}, file)
"""

on_one_worker = pytest.mark.xdist_group("release")


def facts(fields, path=()):
    """Each value of a manifest, by its path."""
    if fields and isinstance(fields, list) and isinstance(fields[0], dict):
        fields = dict(enumerate(fields))
    if not isinstance(fields, dict):
        return {path: fields}
    return {inner: value for key, part in fields.items() for inner, value in facts(part, (*path, key)).items()}


def assert_whole(folder):
    """Every stored value is there, where format 2 has it. Only what the processor's files say is left to those."""
    stored, opened = json.loads((folder / "etkit.json").read_bytes()), read_manifest(folder).model_dump(mode="json")
    if stored["format_version"] == 1:
        assert len(opened["media"]) == bool(stored["media"]) and opened["task"] == "text-generation"
        medium = opened["media"][0] if opened["media"] else None
        opened |= {"format_version": 1, "media": medium, "preprocessor": medium and medium["preprocessor"]}
        for key in ("patches", "placeholder_text", "single_unit_options") if medium else ():
            del stored["media"][key]
    del stored["checksum"]
    found = facts(opened)
    assert {path: found.get(path, "missing") for path in facts(stored)} == facts(stored)
    assert Recipe.model_validate(stored["recipe"]).model_dump(mode="json", exclude_unset=True) == stored["recipe"]


@pytest.mark.quick
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_manifest_opens_whole(version, tmp_path):
    shutil.copy(ROOT / f"tests/manifests/{version}.json", tmp_path / "etkit.json")
    assert_whole(tmp_path)


@pytest.fixture(scope="module")
def release(tmp_path_factory, standin):
    """A folder with the release's source, and a bundle of each kind that it wrote."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"This copy of the repository doesn't have the commit {RELEASE}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    synthetic.picture(0, 96, 64).save(folder / "a.png")
    soundfile.write(folder / "a.wav", synthetic.sound(0, 2, 16000), 16000, "FLOAT")
    jobs = {kind: (str(standin(name)), options) for kind, (name, options) in KINDS.items()}
    # The release keeps only sizes that the processor does, and the published one scales small pictures up.
    small = shutil.copytree(standin("qwen3-vl"), tmp_path_factory.mktemp("small") / "qwen3-vl")
    edit_json(small / "processor_config.json", image_processor=Qwen2VLImageProcessor(patch_size=16).to_dict())
    jobs["vision"] = str(small), KINDS["vision"][1]
    outcome = python("-c", EXPORT, json.dumps(jobs), cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)})
    assert outcome.status == 0, outcome.err[-3000:]
    return folder


@on_one_worker
@pytest.mark.parametrize("kind", KINDS)
def test_a_released_bundle_gives_its_tokens_and_passes_verify(kind, release, standin, monkeypatch):
    monkeypatch.chdir(release)
    before, then = (release / kind / "etkit.json").read_bytes(), json.loads((release / f"{kind}.json").read_bytes())
    assert json.loads(before)["format_version"] == 1
    assert_whole(release / kind)
    reply = etkit.load(kind).chat().send("What is this?", **then["files"], max_new_tokens=12)
    assert reply.token_ids == then["token_ids"]
    verdict = etkit.verify(kind, standin(KINDS[kind][0]))
    assert verdict.failures() == [] and (kind == "pt2" or verdict.stock["text"])
    assert (release / kind / "etkit.json").read_bytes() == before


@on_one_worker
def test_a_released_bundle_in_a_program_without_etkit(release):
    options = ["--image", release / "a.png", "--say", "What is this?", "--max-new-tokens", 12]
    [turn] = run_app("stock_multimodal", release / "vision", *options)
    assert turn["text"] == json.loads((release / "vision.json").read_bytes())["text"]
    then = python(release / "runners/stock_multimodal.py", release / "vision", *options).json()
    assert (turn["text"], turn["segments"]) == (then["text"], then["segments"])


@on_one_worker
def test_a_released_bundle_can_be_inspected_and_replaced(release, standin, tmp_path):
    folder = shutil.copytree(release / "text", tmp_path / "b")
    assert "No problems found" in cli("inspect", folder).out
    assert cli("export", "--model", standin("llama3"), "-o", folder, "--force", "--no-check").status == 0
    assert json.loads((folder / "etkit.json").read_bytes())["format_version"] == FORMAT_VERSION


@on_one_worker
def test_the_released_recipes_open(release):
    files = sorted((release / "models").glob("*.toml"))
    assert len(files) > 20 and all(read(file).model == read(file.stem).model for file in files)
