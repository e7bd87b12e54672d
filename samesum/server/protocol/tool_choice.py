"""`tool_choice`. As in vLLM, a call that must come is written as plain JSON, under a schema that allows no other."""

import json
from typing import Any, NamedTuple

from samesum.server.protocol.fields import Fields

AUTO = "auto"
NONE = "none"
REQUIRED = "required"
NAMED = "named"


class FunctionCall(NamedTuple):
    """A call as a client gets it, with its arguments as JSON text. It has an `id` if the model wrote one."""

    name: str
    arguments: str
    id: str | None = None


def _parameters(function: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of a function's arguments, which are an object even if it does not say so."""
    parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    # llguidance takes no other keyword beside a `$ref` that is recursive.
    return parameters if "$ref" in parameters else {"type": "object"} | parameters


class ToolChoice:
    """Says whether the model may, must or must not call a request's `tools`, and reads the calls that it must make."""

    def __init__(self, fields: Fields, tools: list[dict[str, Any]]) -> None:
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._name = ""
        self.allows_several = fields.take("parallel_tool_calls", bool, default=True)
        choice = fields.take("tool_choice", str, dict, default=AUTO)
        if isinstance(choice, dict):
            self._name = Fields(choice, "tool_choice").nested("function").require("name", str)
            if self._name not in self._functions:
                raise fields.error("tool_choice", f"names {self._name!r:.80}, which is not among the tools")
            choice = NAMED
        elif choice not in (AUTO, NONE, REQUIRED):
            raise fields.error("tool_choice", f"is {choice!r:.40}; use auto, none, required or a function")
        if choice == REQUIRED and not tools:
            raise fields.error("tool_choice", "is required, and there are no tools")
        self.mode = choice if tools else NONE
        for index, tool in enumerate(tools):
            function = Fields(tool["function"], f"tools[{index}].function")
            if function.take("strict", bool) and self.mode == AUTO:
                raise function.error(
                    "strict", "holds only if tool_choice is required or a function; choose one, or drop it"
                )

    @property
    def is_forced(self) -> bool:
        """Say whether the answer must be a call."""
        return self.mode in (REQUIRED, NAMED)

    def schema(self) -> dict[str, Any]:
        """Return the schema of a forced answer: the named tool's arguments, or else a list of calls of any tools."""
        if self.mode == NAMED:
            return _parameters(self._functions[self._name])
        calls = []
        for index, (name, function) in enumerate(self._functions.items()):
            # With an `$id`, a `$ref` starts from the tool's own schema, and not from the list of calls.
            parameters = {"$id": f"urn:tool:{index}"} | _parameters(function)
            calls.append(
                {
                    "type": "object",
                    "properties": {"name": {"const": name}, "parameters": parameters},
                    "required": ["name", "parameters"],
                    "additionalProperties": False,
                }
            )
        schema = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
        return schema if self.allows_several else schema | {"maxItems": 1}

    def forced_calls(self, text: str) -> list[FunctionCall]:
        """Return the calls in a forced answer, or none if it was cut short."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return []
        if self.mode == NAMED:
            return [FunctionCall(self._name, text)]
        return [FunctionCall(call["name"], json.dumps(call["parameters"], ensure_ascii=False)) for call in value]
