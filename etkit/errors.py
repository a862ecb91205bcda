"""The errors that users are meant to read: one line for the cause, one for the remedy."""

import difflib
import textwrap
from collections.abc import Iterable
from typing import Any

SAVE_AGAIN = "Download or save it again."
DIVERGED = "The checkpoint is damaged, or its training diverged: take an earlier one."
NEEDS_FAMILY = "This architecture needs a family, or a change to its family: see docs/adding-a-model.md."


class EtkitError(Exception):
    """A job that could not be done."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}" if remedy else cause)
        self.cause = cause


class UsageError(EtkitError, ValueError):
    """A wrong call: an option, a recipe or an input that the caller has to change."""

    exit_status = 2


class TooLong(UsageError):
    """A prompt that can't fit the context."""


class UnsupportedError(EtkitError):
    """A model that can't be exported faithfully."""


class BundleError(EtkitError):
    """A bundle that is incomplete, altered or too new."""


class CheckError(EtkitError):
    """A bundle whose results differ from the original model's."""


class Fault(CheckError):
    """A difference that rounding doesn't explain."""


def require_type(name: str, value: object, kinds: Any, wanted: str) -> None:
    """Refuse an argument of the Python API that is of none of `kinds`. `wanted` says them in words."""
    if not isinstance(value, kinds):
        raise UsageError(f"`{name}` can't be of type {type(value).__name__}.", f"Pass {wanted}.")


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    return textwrap.shorten(lines[0], 280, placeholder=" …").rstrip(". ") if lines else type(error).__name__
