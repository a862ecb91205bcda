"""Fill the templates that lie beside the modules that use them."""

from pathlib import Path
from typing import Any

import jinja2


def render(template: Path, **values: Any) -> str:
    """Values are escaped in an HTML template."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=".html" in template.suffixes,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["megabytes"] = megabytes
    return environment.get_template(template.name).render(**values) + "\n"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.{0 if size >= 1e8 else 1}f} MB"
