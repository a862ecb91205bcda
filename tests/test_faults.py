"""Exports that die, and bundles that are damaged: nothing is lost, and nothing crashes."""

import getpass
import json
import os
import shutil
import signal
from unittest import mock

import pytest
from helpers import ROOT, cli, python

import etkit
from etkit.bundle.staging import staged
from etkit.spec.files import Entry
from etkit.spec.manifest import read_manifest

SABOTAGED = """
import os, resource, signal, sys
from unittest import mock
from etkit.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
target, action = sys.argv.pop(1), sys.argv.pop(1)
if action == "full":  # writes fail past this size, as they do on a full disk
    import etkit.exporter
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(target), int(target)))
else:
    mock.patch(target, side_effect=lambda *args, **kwargs: os.kill(os.getpid(), getattr(signal, action))).start()
main()
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace(folder, source, *options):
    return ["export", "--model", source, "-o", folder, "--force", *options]


@pytest.mark.parametrize(
    ("target", "action"),
    [
        ("etkit.pte.file.Writer.finish", "SIGKILL"),
        ("etkit.exporter.check_export", "SIGKILL"),
        ("etkit.bundle.staging._exchange", "SIGKILL"),
        ("etkit.pte.file.Writer.finish", "SIGINT"),
        ("etkit.exporter.write_readme", "SIGTERM"),
        ("300000", "full"),
    ],
)
def test_a_dying_export_leaves_the_earlier_bundle(target, action, own_bundle, standin):
    before = contents(own_bundle)
    outcome = python("-c", SABOTAGED, target, action, *replace(own_bundle, standin("qwen3"), "--quantize", "none"))
    assert outcome.status == {"SIGKILL": -signal.SIGKILL, "full": 1}.get(action, 130) and "Traceback" not in outcome.err
    assert contents(own_bundle) == before
    if action == "full":
        outcome.assert_error(1, "Free some space")
    if action != "SIGKILL":
        assert os.listdir(own_bundle.parent) == ["bundle"]
    assert cli(*replace(own_bundle, standin("qwen3"))).status == 0
    assert os.listdir(own_bundle.parent) == ["bundle"] and read_manifest(own_bundle).source.model_type == "qwen3"


def test_too_little_disk_is_reported_before_the_work(standin, tmp_path):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000)):
        outcome = cli("export", "--model", standin("qwen3"), "-o", tmp_path / "b")
    outcome.assert_error(1, "is free")
    assert "Writing" not in outcome.err and not os.listdir(tmp_path)


def test_two_exports_cannot_mix(standin, tmp_path):
    with pytest.raises(InterruptedError), staged(tmp_path / "b", force=False) as (folder, _):
        (folder / "first").touch()
        cli(*replace(tmp_path / "b", standin("qwen3"))).assert_error(1, "Another export")
        assert os.listdir(folder) == ["first"]
        raise InterruptedError


def test_only_what_etkit_wrote_is_replaced(own_bundle, standin, tmp_path):
    cli("export", "--model", standin("qwen3"), "-o", own_bundle).assert_error(2, "--force")
    (own_bundle / "notes").mkdir()
    (own_bundle / "notes/mine.txt").write_text("mine")
    assert cli(*replace(own_bundle, standin("qwen3"))).status == 0
    assert (own_bundle / "notes/mine.txt").read_text() == "mine"
    (own_bundle / "README.md").write_text("my own words")
    source = shutil.copytree(standin("qwen3"), tmp_path / "source")
    before = contents(tmp_path)
    for output in (own_bundle, own_bundle / "notes", own_bundle / "notes/mine.txt", source):
        cli(*replace(output, source)).assert_error(2, str(output))
    assert contents(tmp_path) == before


def test_force_keeps_the_folders_permissions(own_bundle, standin):
    (own_bundle / "notes").mkdir(0o700)
    own_bundle.chmod(0o750)
    assert cli(*replace(own_bundle, standin("qwen3"), "--no-check")).status == 0
    assert [folder.stat().st_mode & 0o777 for folder in (own_bundle, own_bundle / "notes")] == [0o750, 0o700]


def test_only_a_failure_at_the_output_is_blamed_on_it(standin, tmp_path):
    (tmp_path / "file").touch()
    cli(*replace(tmp_path / "file/b", standin("qwen3"))).assert_error(1, "Can't write")
    with mock.patch("etkit.exporter.open_checkpoint", side_effect=PermissionError(13, "Permission denied", "/m/a.bin")):
        cli(*replace(tmp_path / "b", standin("qwen3"))).assert_error(1, "Can't open /m/a.bin: Permission denied")


def test_the_readme_may_be_edited_or_removed(own_bundle):
    expected = etkit.load(own_bundle).chat().send("Hi", max_new_tokens=3).token_ids
    for change in (lambda file: file.write_text("Ours."), lambda file: file.unlink()):
        change(own_bundle / "README.md")
        assert etkit.load(own_bundle).chat().send("Hi", max_new_tokens=3).token_ids == expected


@pytest.mark.parametrize("damage", ["missing", "truncated", "altered"])
def test_each_damaged_file_is_named(damage, bundle, tmp_path):
    folder = shutil.copytree(bundle("smolvlm", split=True), tmp_path / "b")
    for path in sorted({*folder.iterdir()} - {folder / "README.md"}):
        data = path.read_bytes()
        middle = len(data) // 2
        path.unlink()
        if damage != "missing":
            flipped = (
                data.replace(b": 256", b": 257")
                if path.name == "etkit.json"
                else data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            )
            path.write_bytes(data[:middle] if damage == "truncated" else flipped)
        cli("generate", folder, "--prompt", "Hi").assert_error(
            1, path.name, "" if path.name == "etkit.json" else damage
        )
        path.write_bytes(data)


def rewrite(folder, change):
    manifest = read_manifest(folder)
    change(manifest)
    manifest.write(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m, "format_version", 99), "format version 99"),
        (lambda m: setattr(m, "task", "dancing"), "task 'dancing'"),
        (lambda m: setattr(m.device, "executorch", "9.0"), "needs ExecuTorch 9.0"),
        (lambda m: m.methods.update(forward="../model.pte"), "outside the bundle"),
        (lambda m: m.files.update({"/model.pte": m.files["model.pte"]}), "outside the bundle"),
        (lambda m: setattr(m, "processor_class", "pipeline"), "class pipeline"),
    ],
)
def test_a_manifest_that_cannot_be_followed(change, cause, own_bundle):
    rewrite(own_bundle, change)
    cli("generate", own_bundle, "--prompt", "Hi").assert_error(1, cause)


def test_loading_runs_no_code_of_the_bundle(own_bundle, tmp_path):
    (own_bundle / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name in ("tokenizer_config.json", "config.json"):
        classes = {"AutoTokenizer": ["own.Own", "own.Own"], "AutoConfig": "own.Own"}
        (own_bundle / name).write_text(json.dumps(json.loads((own_bundle / name).read_text()) | {"auto_map": classes}))
        rewrite(own_bundle, lambda m, name=name: m.files.update({name: Entry.of(own_bundle / name)}))
    assert etkit.load(own_bundle).chat().send("Hi", max_new_tokens=1).token_ids and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["llama3", "qwen3-vl", "granite-speech"])
def test_a_bundle_says_nothing_of_this_machine(name, bundle, standin):
    for path, data in contents(bundle(name)).items():
        for secret in (standin(name).parent, bundle(name).parent, ROOT, f"/{getpass.getuser()}/"):
            assert str(secret).encode() not in data, path
