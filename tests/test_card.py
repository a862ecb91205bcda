"""A bundle's folder can be uploaded to the Hub as it is."""

import shutil

import pytest
from helpers import SMOLLM2
from huggingface_hub import ModelCard

import etkit


def test_the_readme_is_a_model_card(bundle):
    card = ModelCard.load(bundle(SMOLLM2, quantize="int8") / "README.md")
    assert card.data.to_dict() == {
        "base_model": SMOLLM2, "base_model_relation": "quantized", "license": "apache-2.0",
        "library_name": "executorch", "pipeline_tag": "text-generation", "tags": ["etkit"],
    }  # fmt: skip
    assert card.text.lstrip().startswith(f"# {SMOLLM2}")


@pytest.mark.quick
def test_a_folders_licence_goes_with_it(standin, tmp_path):
    folder = shutil.copytree(standin("llava"), tmp_path / "m")
    terms = {"license": "other", "license_name": "ours: #1", "license_link": "LICENSE.txt"}
    (folder / "README.md").write_text("---\n" + "".join(f'{key}: "{text}"\n' for key, text in terms.items()) + "---\n")
    (folder / "LICENSE.txt").write_bytes(b"Terms \xa9\r\n")
    (tmp_path / "secret").write_text("A key")
    (folder / "NOTICE").symlink_to(tmp_path / "secret")
    bundle = etkit.export(model=folder, output=tmp_path / "b", check=False)
    data = ModelCard.load(bundle / "README.md").data.to_dict()
    assert terms.items() <= data.items() and "base_model" not in data and data["pipeline_tag"] == "image-text-to-text"
    assert (bundle / "LICENSE.txt").read_bytes() == b"Terms \xa9\r\n" and not (bundle / "NOTICE").exists()
    (bundle / "LICENSE.txt").unlink()  # as an app may
    assert etkit.load(bundle)
    (folder / "README.md").write_text("---\nlicense: [mit, apache-2.0]\n---\n")
    etkit.export(model=folder, output=bundle, check=False, force=True)
    assert ModelCard.load(bundle / "README.md").data.license == ["mit", "apache-2.0"]
