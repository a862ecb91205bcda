"""Recipes, and the command line's manners."""

import io
import os
import shutil

import pytest
from helpers import ROOT, cli, python

import etkit
from etkit.cli.output import write
from etkit.spec.recipe import read, resolve, shipped


def test_recipes_are_listed_and_valid():
    lines = cli("recipes").out.splitlines()
    assert [line.split()[0] for line in lines] == list(shipped()) and all(read(name).model for name in shipped())


def test_options_override_a_recipe():
    assert (resolve("voxtral").quantize, resolve("voxtral", quantize="int8").quantize) == ("int4", "int8")
    assert resolve("voxtral", backend="pt2").quantize == "none"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('quantise = "int8"', ["'quantise'", "Did you mean 'quantize'"]),
        ('[[rules]]\nmatch = "*"\nquantize = "int4"\ngrup = 32', ["Did you mean 'group'"]),
        ('quantize = "int3"', ["int3", "'int4'"]),
        ("context = 99999999", ["context", "1048576"]),
        ("context = ", ["not valid TOML", "line 1"]),
        ("context = 64", ["no model"]),
    ],
)
def test_bad_recipes(text, words, tmp_path):
    (tmp_path / "r.toml").write_text(text + "\n")
    cli("export", "--recipe", tmp_path / "r.toml").assert_error(2, *words)


def test_a_recipe_as_windows_saves_it(standin, tmp_path):
    shutil.copytree(standin("qwen3"), tmp_path / "my model")
    (tmp_path / "My Recipe.TOML").write_bytes('\ufeff\r\nmodel = "my model"\r\n\r\ncontext = 99\r\n'.encode())
    assert cli("export", "--recipe", tmp_path / "My Recipe.TOML", "-o", tmp_path / "b").status == 0
    assert etkit.load(tmp_path / "b").manifest.limits.context == 99


def test_wrong_calls(standin, bundle, tmp_path):
    export = ["export", "--model", standin("qwen3"), "-o", tmp_path / "b"]
    cli("export", "--recipe", "voxtrall").assert_error(2, "Did you mean 'voxtral'")
    cli("export", "--model", tmp_path / "absent", "-o", tmp_path / "b").assert_error(2, "not a folder")
    cli(*export, "--context", 5000).assert_error(2, "4096")
    cli(*export, "--stateless").assert_error(2, "--backend pt2")
    cli(*export, "--backend", "pt2", "--quantize", "int8").assert_error(2, "doesn't quantize")
    cli(*export, "--split").assert_error(2, "none")
    cli("generate", bundle("llama3")).assert_error(2, "--prompt")
    cli("generate", bundle("llama3"), "--prompt", "Hi", "--repetition-penalty", -1).assert_error(2, "penalty")
    cli("transcribe", bundle("llama3"), "a.wav").assert_error(2, "no audio encoder")
    assert cli("export", "--quantize", "int3").status == 2 and not os.listdir(tmp_path)


def test_generate(bundle, original):
    def reply(*options):
        return cli("generate", bundle("llama3"), "--prompt", "Hello [b]you[/b]", "--max-new-tokens", 9, *options)

    raw, ids = (
        reply("--raw", "--json").json(),
        etkit.load(bundle("llama3")).tokenizer("Hello [b]you[/b]", return_tensors="pt"),
    )
    assert raw["token_ids"] == original("llama3").generate(**ids, max_new_tokens=9)[0, -9:].tolist()
    assert raw["finish_reason"] == "length" and raw["timings"]["decode_tokens_per_second"] > 0
    assert reply("--raw").out == raw["text"] + "\n"
    assert reply("--top-k", 50, "--seed", 1).out == reply("--top-k", 50, "--seed", 1).out != reply().out


def test_bench(bundle):
    figures = cli("bench", bundle("llava", quantize="int8"), "--runs", 2, "--profile", "--json").json()
    assert {"load_seconds", "decode_at_64_tokens_per_second", "encoder_seconds", "resident_megabytes"} < set(figures)
    assert any("Fully Connected" in name for times in figures.pop("profile").values() for name in times)
    assert all(figure["min"] > 0 for name, figure in figures.items() if "second" in name)


def test_help_imports_nothing_slow():
    outcome = python("-X", "importtime", "-m", "etkit", "--help")
    assert "export" in outcome.out and "\x1b" not in outcome.out
    assert not {"torch", "transformers", "pydantic", "numpy"} & {
        line.split("|")[-1].strip() for line in outcome.err.splitlines()
    }


def test_debug_shows_the_traceback():
    assert "Traceback" in python("-m", "etkit", "export", "--recipe", "x", "--debug").err


def test_completion():
    words = {"_ETKIT_COMPLETE": "complete_bash", "COMP_WORDS": "etkit export --recipe vox", "COMP_CWORD": "3"}
    assert python("-m", "etkit", env=os.environ | words).out.split() == ["voxtral"]


def test_a_models_text_cannot_steer_a_terminal():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    write("a\x1b[2J\tb\n", terminal)
    assert terminal.getvalue() == "a\\x1b[2J\tb\n"


def test_the_support_table_is_current():
    import support_table

    assert support_table.table() in (ROOT / "docs/recipes.md").read_text()


def test_the_readmes_example_from_a_wheel(tmp_path):
    """This takes the dependencies from here; .ci/run also tries the wheel with its own alone."""
    built = python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT)
    assert built.status == 0, built.err
    outcome = python(ROOT / "scripts/check_install.py", env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert outcome.status == 0, outcome.err[-3000:]
    assert str(tmp_path / "site") in outcome.out
