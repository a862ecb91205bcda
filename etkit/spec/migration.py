"""Bring the fields of a stored etkit.json up to today's format. Nothing else knows the earlier formats.

It imports nothing, since the programs of runners/ use it too, through a link.
"""

from typing import Any

FORMAT_VERSION = 2

Fields = dict[str, Any]


def migrated(fields: Fields) -> Fields:
    """`fields` is left as it is, and so is the bundle."""
    while fields["format_version"] < FORMAT_VERSION:
        fields = _STEPS[fields["format_version"]](fields) | {"format_version": fields["format_version"] + 1}
    return fields


def _from_1(old: Fields) -> Fields:
    """Format 1 has no task and at most one medium, and repeats some of what the processor says."""
    new = {key: value for key, value in old.items() if key != "preprocessor"} | {"task": "text-generation", "media": []}
    if old["media"]:
        repeated = ("patches", "placeholder_text", "single_unit_options")
        medium = {key: value for key, value in old["media"].items() if key not in repeated}
        new["media"] = [medium | {"preparation": medium["preparation"] or None, "preprocessor": old["preprocessor"]}]
    if old["device"]:
        new["device"] = old["device"] | {"prompt": {"dates": {}} | old["device"]["prompt"]}
    return {"stop_texts": []} | new


_STEPS = {1: _from_1}
