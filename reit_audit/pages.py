"""Every HTML page is a template that extends page.html, which escapes its values unless told."""

import re
from html import escape
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def render(template: Path, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["sentence"] = _sentence
    return environment.get_template(template.name).render(values)


def _sentence(text: str) -> str:
    """Escaped, with `code` set as code and each interval kept on one line."""
    marked = re.sub(r"`(\w+)`", r"<code>\1</code>", escape(text))
    return re.sub(r"(\[[+−]?[\d.]+,) ", r"\1&nbsp;", marked)
