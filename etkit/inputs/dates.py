"""Templates that tell the model the date. A prompt's pieces have a marker there, which an app fills in."""

import datetime
import re
from collections.abc import Iterable

from etkit.spec.device import DateForms

_MARKER = re.compile(r"\{date:([^{}]*)\}")
# strftime's fields, as Kotlin's and Swift's formatters write them.
_FIELDS = {
    "%Y": "yyyy", "%y": "yy", "%m": "MM", "%-m": "M", "%B": "MMMM", "%b": "MMM", "%d": "dd", "%-d": "d", "%A": "EEEE",
    "%a": "EEE", "%H": "HH", "%I": "hh", "%M": "mm", "%S": "ss", "%p": "a", "%F": "yyyy-MM-dd", "%T": "HH:mm:ss",
}  # fmt: skip
# Two moments that differ in every field.
SAMPLE_DAYS = datetime.datetime(2031, 3, 1, 4, 5, 6), datetime.datetime(2042, 11, 28, 17, 38, 49)
# A clock is a Jinja macro that takes the place of transformers' `strftime_now`: templates can't be given functions.
_CLOCK = "{%% macro strftime_now(form) %%}{{ %s }}{%% endmacro %%}"
MARKING_CLOCK = _CLOCK % "'{date:' ~ form ~ '}'"


def stopped_clock(day: datetime.datetime) -> str:
    return _CLOCK % " | ".join(["form", *(f"replace('{field}', '{day.strftime(field)}')" for field in _FIELDS)])


SAMPLE_CLOCK = stopped_clock(SAMPLE_DAYS[0])


def filled(text: str, day: datetime.datetime) -> str:
    return _MARKER.sub(lambda marker: day.strftime(marker[1]), text)


def markers(texts: Iterable[str]) -> dict[str, DateForms]:
    """Each marker in `texts`, with its form for strftime and as a Unicode date pattern."""
    found = {marker[0]: marker[1] for text in texts for marker in _MARKER.finditer(text)}
    return {marker: {"strftime": form, "pattern": _pattern(form)} for marker, form in found.items()}


def _pattern(form: str) -> str:
    def translated(part: re.Match[str]) -> str:
        return _FIELDS.get(part[0]) or "'" + part[0].replace("'", "''") + "'"

    return re.sub(r"%-?[A-Za-z]|[A-Za-z']+", translated, form)
