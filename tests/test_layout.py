"""Imports go one way, and shared code never asks which model or backend it has."""

import ast
import re
import shutil

import pytest
from helpers import ROOT

pytestmark = pytest.mark.quick

# Each part may import only those before it.
BASICS = ["errors", "shipped", "templating", "text", "progress", "quiet"]
ORDER = [
    *BASICS, "spec", "inputs", "graph", "checkpoint", "capture", "quantize", "pte", "backends", "bundle", "runtime",
    "verification", "jobs", "exporter", "cli",
]  # fmt: skip
# Some need fewer.
ONLY = {"graph": ["errors"], "runtime": [*BASICS, "spec", "inputs", "pte"]}
ENTRY_POINTS = {"__init__", "__main__"}


def imports(file, package):
    """The full name of all that a file imports, within functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = file.relative_to(package.parent).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)


def backward_imports(package):
    found = []
    for file in sorted(package.rglob("*.py")):
        part = file.relative_to(package).parts[0].removesuffix(".py")
        if part in ENTRY_POINTS:
            continue
        allowed = [part, *ONLY.get(part, ORDER[: ORDER.index(part)])]
        for name in imports(file, package):
            top, _, rest = name.partition(".")
            is_backward = top == "etkit" and rest.partition(".")[0] not in allowed
            if is_backward or (part in ("spec", "graph") and top == "transformers"):
                found.append(f"{file.relative_to(package)}: {name}")
    return found


def test_imports_go_one_way():
    assert backward_imports(ROOT / "etkit") == []


@pytest.mark.parametrize(
    ("file", "line", "name"),
    [
        ("spec/media.py", "from etkit.inputs import dates", "etkit.inputs.dates"),
        ("checkpoint/parts.py", "def f():\n    from etkit import capture", "etkit.capture"),
        ("graph/ir.py", "from ..quantize import plan", "etkit.quantize.plan"),
        ("graph/ir.py", "import transformers", "transformers"),
        ("runtime/model.py", "import etkit.graph.ir", "etkit.graph.ir"),
        ("pte/file.py", "import etkit", "etkit"),
    ],
)
def test_a_planted_import_is_found(file, line, name, tmp_path):
    package = shutil.copytree(ROOT / "etkit", tmp_path / "etkit")
    with (package / file).open("a") as source:
        source.write(f"{line}\n")
    assert backward_imports(package) == [f"{file}: {name}"]


def words_in_code(file):
    """Its names and strings, without docstrings and comments."""
    tree = ast.parse(file.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and id(node) not in docstrings:
            yield str(node.value)
        yield from (getattr(node, field, None) or "" for field in ("id", "attr", "name"))


def files_that_say(pattern):
    files = (ROOT / "etkit").rglob("*.py")
    found = [file for file in files if re.search(pattern, " ".join(words_in_code(file)), re.IGNORECASE)]
    return {file.relative_to(ROOT / "etkit").as_posix() for file in found}


def test_only_families_and_adapters_name_a_model():
    names = "mistral(?!_common)|voxtral|idefics|smolvlm|qwen|granite|gemma|llava|image_grid_thw|input_features_mask"
    folders = {name.rpartition("/")[0] for name in files_that_say(names)}
    assert folders == {"capture/families", "inputs/adapters"}


def test_the_exporter_and_its_check_name_no_backend():
    assert not files_that_say(r"\b(xnnpack|pt2)\b") & {"exporter.py", "verification/faults.py", "bundle/contents.py"}
