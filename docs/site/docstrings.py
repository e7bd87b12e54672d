"""A Griffe extension that keeps Markdown from reading the shapes in our docstrings as links or HTML."""

import re

import griffe

# The first alternative matches code, so that the second sees only prose.
CODE_OR_MARKUP = re.compile(r"(?P<code>```.*?```|`[^`]*`)|[\[<*]", re.DOTALL)
ESCAPES = {"[": "&#91;", "<": "&lt;", "*": "&#42;"}


class LiteralShapes(griffe.Extension):
    """Escapes brackets, angle brackets and stars outside code, as in `[T D] * [D]`."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Rewrite the docstring of each object as it is read."""
        if obj.docstring:
            obj.docstring.value = CODE_OR_MARKUP.sub(
                lambda match: match["code"] or ESCAPES[match[0]], obj.docstring.value
            )
