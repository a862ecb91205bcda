"""Keep libraries' warnings, logs and bars out of a normal run. ETKIT_DEBUG=1, or --debug, lets them through."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

DEBUG_VARIABLE = "ETKIT_DEBUG"


def is_debugging() -> bool:
    return bool(os.environ.get(DEBUG_VARIABLE))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    if is_debugging():
        yield
        return
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def no_hub_bars() -> Iterator[None]:
    from huggingface_hub import utils as hub
    from transformers.utils import logging as transformers_logging

    was_enabled = not hub.are_progress_bars_disabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()


@contextlib.contextmanager
def muted(*descriptors: int) -> Iterator[None]:
    """Drop what native code writes to these file descriptors."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in descriptors if not is_debugging()}
    try:
        with open(os.devnull, "wb") as null:
            for descriptor in saved:
                os.dup2(null.fileno(), descriptor)
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
