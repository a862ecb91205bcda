"""A language as people name it."""

import re
from collections.abc import Collection

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from etkit.errors import UsageError, suggest


def language_code(name: str, known: Collection[str]) -> str:
    """Of `fr`, `French`, `fr-CA` or `<|fr|>`."""
    plain = name.strip().strip("<|>").lower()
    code = TO_LANGUAGE_CODE.get(plain) or re.split("[-_]", plain)[0]
    if code not in known:
        names = [word for word, own in TO_LANGUAGE_CODE.items() if own in known]
        remedy = suggest(plain, names) if len(plain) > 3 else f"Choose from: {', '.join(sorted(known))}."
        raise UsageError(f"This model doesn't know the language '{name}'.", remedy)
    return code
