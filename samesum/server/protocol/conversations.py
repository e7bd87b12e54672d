"""Reads the messages and tools of a request, and renders them by the server's chat template."""

from typing import Any, NamedTuple

from samesum.core.errors import placed
from samesum.core.text.conversations import checked_conversation
from samesum.core.text.templates import render
from samesum.server.protocol.completions import encoded
from samesum.server.protocol.fields import Fields
from samesum.server.protocol.served import ServedModel

MAX_MESSAGES = 4096
MAX_TOOLS = 256
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# These keywords steer transformers' `apply_chat_template` itself, and are no variables of a template.
_NOT_VARIABLES = frozenset(
    (
        "chat_template",
        "conversation",
        "messages",
        "tools",
        "documents",
        "tokenize",
        "tokenizer_kwargs",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
    )
)


class RenderedChat(NamedTuple):
    """A conversation's tokens, with the tools that it offers."""

    tokens: list[int]
    tools: list[dict[str, Any]]


def _read_tools(fields: Fields) -> list[dict[str, Any]]:
    tools = fields.take("tools", list, default=[], longest=MAX_TOOLS)
    for index, tool in enumerate(tools):
        tool_fields = Fields(tool, f"tools[{index}]")
        if tool_fields.take("type", str, default="function") != "function":
            raise tool_fields.error("type", "must be function")
        function = tool_fields.nested("function")
        function.require("name", str)
        function.take("parameters", dict)
    return tools


def _for_template(message: Any) -> Any:
    """Let a client send an answer back as it came: with its `reasoning` under that name, and a null content."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return message
    message = message | {"content": message.get("content") or ""}
    if message.get("reasoning") and not message.get("reasoning_content"):
        message["reasoning_content"] = message["reasoning"]
    return message


def _reasoning_variables(served: ServedModel, fields: Fields) -> dict[str, Any]:
    """Return the template's variables for a `reasoning_effort`, and refuse one that the template would ignore."""
    effort = fields.take("reasoning_effort", str)
    if effort is None:
        return {}
    if effort not in REASONING_EFFORTS:
        raise fields.error("reasoning_effort", f"is {effort!r:.40}; use one of {', '.join(REASONING_EFFORTS)}")
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}  # many know only whether to think
    template = served.model.tokenizer.template_text
    holds_anyway = effort == "none" and "think" not in template.lower()
    if not (holds_anyway or any(name in template for name in variables)):
        raise fields.error("reasoning_effort", "is not read by this model's chat template; drop it")
    return variables


def _template_options(served: ServedModel, fields: Fields) -> dict[str, Any]:
    """Read the template's keywords, other than the tools."""
    if "chat_template" in fields:
        raise fields.error("chat_template", "cannot come with a request; start the server with --chat-template")
    variables = fields.take("chat_template_kwargs", dict, default={})
    if reserved := variables.keys() & _NOT_VARIABLES:
        raise fields.error(f"chat_template_kwargs.{min(reserved)}", "is no variable of a template; drop it")
    continues = fields.take("continue_final_message", bool, default=False)
    options = {
        "continue_final_message": continues,
        "add_generation_prompt": fields.take("add_generation_prompt", bool, default=not continues),
        "documents": fields.take("documents", list),
        **_reasoning_variables(served, fields),
    }
    return {name: value for name, value in (options | variables).items() if value is not None}


def read_conversation(served: ServedModel, fields: Fields) -> RenderedChat:
    """Read `messages` with the fields that say how they are rendered, and tokenize them."""
    messages = list(map(_for_template, fields.require("messages", list, longest=MAX_MESSAGES)))
    tools = _read_tools(fields)
    options = _template_options(served, fields) | {"tools": tools}
    add_special_tokens = fields.take("add_special_tokens", bool, default=False)
    with placed("messages"):
        text = render(checked_conversation(messages, options), served.model.tokenizer)
        return RenderedChat(encoded(served, text, add_special_tokens=add_special_tokens), tools)
