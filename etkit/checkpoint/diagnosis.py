"""Faults of a checkpoint that would otherwise surface later, and be blamed on its architecture."""

import contextlib
from collections.abc import Iterator

import torch

from etkit.checkpoint.model import Checkpoint
from etkit.errors import EtkitError, UnsupportedError, UsageError, first_line
from etkit.inputs.messages import Message
from etkit.inputs.prompts import Prompter


@contextlib.contextmanager
def checkpoint_blamed_first(checkpoint: Checkpoint) -> Iterator[None]:
    """Where tracing fails, see whether transformers itself can run the model."""
    try:
        yield
    except UnsupportedError as refusal:
        if isinstance(refusal.__cause__, UnsupportedError | None):  # the tracer knows its reason
            raise
        if checkpoint.model.main_input_name != "input_ids":
            raise
        try:
            with torch.inference_mode():
                checkpoint.model(input_ids=torch.ones(1, 2, dtype=torch.int64), use_cache=False)
        except Exception as error:
            cause = f"{checkpoint.name} doesn't run in transformers itself: {first_line(error)}."
            raise EtkitError(cause, "Mend its config.json.") from error
        raise


def refuse_unusable_prompts(checkpoint: Checkpoint, prompter: Prompter) -> None:
    """A tokenizer may have a few more tokens than the table has rows, but no prompt may need them."""
    rows = checkpoint.model.get_input_embeddings().num_embeddings
    try:
        largest = int(prompter.chat([Message("user", "Hello there")])["input_ids"].max())
    except UsageError as error:
        cause = (
            f"The chat template of {checkpoint.name} fails on a plain message: {first_line(error.__cause__ or error)}."
        )
        raise EtkitError(cause, "Mend chat_template.jinja, or save the tokenizer again.") from error
    if largest >= rows:
        raise UsageError(
            f"The tokenizer's prompts have the token {prompter.tokenizer.convert_ids_to_tokens(largest)!r} "
            f"({largest}), and the model's table has only {rows} rows.",
            "Use the tokenizer that the model was trained with, or save the model with its resized table.",
        )
