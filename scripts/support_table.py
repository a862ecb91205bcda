"""Print the table of recipes for docs/recipes.md. A test holds the page to it."""

from standin_shapes import TINY

from etkit.spec.recipe import read, shipped

REAL_WEIGHTS = {
    "smollm2",
    "smolvlm",
    "smolvlm2",
    "gpt2",
    "smollm3",
    "granite-moe",
    "whisper",
    "minilm",
}  # in the tests, or in docs/performance.md


def table() -> str:
    rows = ["| Recipe | Checkpoint | Default | Verified on |", "|---|---|---|---|"]
    verified_on = dict.fromkeys(TINY, "random weights") | dict.fromkeys(REAL_WEIGHTS, "real weights")
    for name in shipped():
        evidence = verified_on.get(name, "nothing")
        rows.append(f"| `{name}` | `{read(name).model}` | {read(name).quantize} | {evidence} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
