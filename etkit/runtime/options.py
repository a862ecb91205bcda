"""How a reply's options are read. `generate()` follows transformers; a reply has etkit's own defaults."""

import copy
from typing import Any

from transformers import GenerationConfig

from etkit.errors import UsageError, require_type

# Options of generate() that a bundle can't honour, with the value that switches each off.
UNSUPPORTED = {
    "num_beams": 1, "num_return_sequences": 1, "guidance_scale": 1, "penalty_alpha": 0, "dola_layers": None,
    "constraints": None, "force_words_ids": None, "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
    "token_healing": False, "output_attentions": False, "output_hidden_states": False,
}  # fmt: skip
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_FRACTIONAL = ("temperature", "repetition_penalty")  # transformers takes no int for these
_COUNTS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size")


def chosen_options(options: dict[str, Any]) -> dict[str, Any]:
    """What the caller has set, by keyword or in `generation_config`."""
    config = options.get("generation_config")
    require_type("generation_config", config, GenerationConfig | None, "a transformers.GenerationConfig")
    given = (config.to_dict() if config else {}) | options
    chosen = {name: value for name, value in given.items() if value is not None}
    for name in chosen.keys() & {*_COUNTS, *_FOR_SAMPLING, *_FRACTIONAL}:
        conversion, wanted = ("__index__", "a whole number") if name in _COUNTS else ("__float__", "a number")
        if isinstance(chosen[name], str) or not hasattr(chosen[name], conversion):
            require_type(name, chosen[name], (), wanted)
    require_type("do_sample", chosen.get("do_sample"), int | None, "True or False")
    return chosen


def for_reply(
    checkpoints: GenerationConfig, stop_tokens: list[int], longest: int, options: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The defaults of one reply, and the options to lay over them. It is greedy unless a sampling option is given."""
    chosen = chosen_options(options)
    for name in ("return_dict_in_generate", "output_logits"):
        if chosen.get(name):
            raise UsageError(f"`{name}` has no effect on a reply.", "Use `model.generate()` for logits and scores.")
    defaults = copy.deepcopy(checkpoints)
    own = dict.fromkeys([*UNSUPPORTED, "max_length"]) | {
        "do_sample": any(name in chosen for name in _FOR_SAMPLING),
        "max_new_tokens": None if "max_length" in chosen else longest,
        "eos_token_id": stop_tokens or None,
    }
    for name, value in own.items():
        setattr(defaults, name, value)
    overrides: dict[str, Any] = {name: float(chosen[name]) for name in _FRACTIONAL if name in chosen}
    if overrides.get("temperature") == 0:
        overrides |= {"do_sample": False, "temperature": 1.0}
    return defaults, {name: value for name, value in options.items() if value is not None} | overrides
