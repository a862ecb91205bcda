"""Bundles and recipes that users have stored keep opening. Add a file for each format version, and change none."""

import json
import shutil

import pytest
from helpers import ROOT

from etkit.bundle.manifest import FORMAT_VERSION, read_manifest
from etkit.recipe import Recipe


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_manifest_opens_whole(version, tmp_path):
    stored = json.loads(shutil.copy(ROOT / f"tests/manifests/{version}.json", tmp_path / "etkit.json").read_bytes())
    fields = read_manifest(tmp_path).model_dump(mode="json", exclude_unset=True)
    assert fields | {"checksum": stored["checksum"]} == stored
    assert Recipe.model_validate(stored["recipe"]).model_dump(mode="json", exclude_unset=True) == stored["recipe"]
