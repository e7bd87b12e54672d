"""Makes a chat template print a chosen date in place of today's.

Templates read the clock by calling `strftime_now(format)`. transformers lets only plain data into a template, so the
function cannot be replaced through an argument. A macro of the same name, put before the template, hides it.
"""

import datetime
import json
from functools import lru_cache

_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ"]
# Jinja drops the line break after the last tag, so the template's own first line renders as it would alone.
_MACRO = (
    "{% macro strftime_now(format) %}"
    "{% for part in format.split('%%') %}"
    "{% set result = namespace(text=part) %}"
    "{% for directive, value in VALUES %}{% set result.text = result.text.replace(directive, value) %}{% endfor %}"
    "{{ result.text }}{{ '' if loop.last else '%' }}"
    "{% endfor %}"
    "{% endmacro %}\n"
)


@lru_cache(maxsize=16)
def with_date(template: str, date: datetime.date) -> str:
    """Return a template that renders as this one would at the start of that day."""
    if "strftime_now" not in template:
        return template
    values = [(directive, date.strftime(directive)) for directive in _DIRECTIVES] + [("%f", "000000")]
    return _MACRO.replace("VALUES", json.dumps(values)) + template
