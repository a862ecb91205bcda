"""Keep libraries' warnings, logs and bars out of a normal run. ETKIT_DEBUG=1, or --debug, lets them through.

All of these are settings of the whole process. The program's own logs and warnings pass, and each setting is put
back when the last thread that needs it is done.
"""

import contextlib
import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

DEBUG_VARIABLE = "ETKIT_DEBUG"

_LIBRARIES = (
    "accelerate", "executorch", "httpx", "huggingface_hub", "mistral_common", "peft", "PIL", "sentence_transformers",
    "torch", "torchao", "torchaudio", "torchvision", "transformers",
)  # fmt: skip
_BELOW_EVERY_HANDLER = -1
_descriptors = threading.RLock()

Setting = Callable[[], contextlib.AbstractContextManager[None]]


def is_debugging() -> bool:
    return bool(os.environ.get(DEBUG_VARIABLE))


def _shared(setting: Setting) -> Setting:
    """`setting`, entered by the first of overlapping users and left by the last."""
    lock, stack, users = threading.RLock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    @functools.wraps(setting)
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users and not is_debugging():
                stack.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return use


@_shared
@contextlib.contextmanager
def quiet() -> Iterator[None]:
    make_record = logging.getLogRecordFactory()

    def make_unheard_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        # No logger's level is touched, since libraries set their own as they are imported.
        record = make_record(*args, **kwargs)
        if str(record.name).partition(".")[0] in _LIBRARIES and record.levelno <= logging.WARNING:
            record.levelno = _BELOW_EVERY_HANDLER
        return record

    logging.setLogRecordFactory(make_unheard_record)
    try:
        with warnings.catch_warnings():
            # A library may blame its caller for a warning. etkit's own notices come from `etkit.progress`.
            warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|copyreg|etkit(?!\.progress))\b")
            yield
    finally:
        if logging.getLogRecordFactory() is make_unheard_record:
            logging.setLogRecordFactory(make_record)


@_shared
@contextlib.contextmanager
def no_hub_bars() -> Iterator[None]:
    from huggingface_hub import utils as hub
    from transformers.utils import logging as transformers_logging

    hub_had_bars, had_bars = not hub.are_progress_bars_disabled(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()  # the hub's too
    try:
        yield
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()
        (hub.enable_progress_bars if hub_had_bars else hub.disable_progress_bars)()


@contextlib.contextmanager
def muted(*descriptors: int) -> Iterator[None]:
    """Drop what native code writes to these file descriptors."""
    with _descriptors:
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
