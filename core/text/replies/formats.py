"""The formats in which models write thoughts and tool calls, under the names of vLLM's `--tool-call-parser`."""

from dataclasses import dataclass

from samesum.core.text.replies import calls
from samesum.core.text.replies.calls import CallReader


@dataclass(frozen=True)
class TaggedFormat:
    """A format whose reply is thoughts between two tags, if any, and then content with marked tool calls in it."""

    read_calls: CallReader | None = None
    call_start: str = ""
    call_end: str = ""  # with none, the calls last to the end of the reply
    inner_markers: tuple[str, ...] = ()  # which `read_calls` needs, and which may be special tokens
    needs_call_end: bool = False  # because a cut call could be read as a whole one
    has_bare_calls: bool = False  # a reply that starts with "{" may be calls, with no marker
    thoughts_start: str = "<think>"
    thoughts_end: str = "</think>"

    @property
    def markers(self) -> set[str]:
        """Return all the texts that have a meaning in this format."""
        return {self.call_start, self.call_end, *self.inner_markers, self.thoughts_start, self.thoughts_end} - {""}


ONLY_THOUGHTS = TaggedFormat()
PLAIN = TaggedFormat(thoughts_start="", thoughts_end="")
_DEEPSEEK = TaggedFormat(
    calls.deepseek_calls,
    call_start="<｜tool▁calls▁begin｜>",
    call_end="<｜tool▁calls▁end｜>",
    inner_markers=("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
)
_XML = TaggedFormat(calls.xml_calls, "<tool_call>", "</tool_call>")
TAGGED_FORMATS = {
    "hermes": TaggedFormat(calls.json_calls, "<tool_call>", "</tool_call>"),
    "qwen3_xml": _XML,
    "qwen3_coder": _XML,
    "llama3_json": TaggedFormat(calls.llama_calls, "<|python_tag|>", has_bare_calls=True),
    "mistral": TaggedFormat(
        calls.mistral_calls,
        call_start="[TOOL_CALLS]",
        inner_markers=("[ARGS]", "[CALL_ID]"),
        thoughts_start="[THINK]",
        thoughts_end="[/THINK]",
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": _DEEPSEEK,
    "glm45": TaggedFormat(
        calls.glm_calls,
        call_start="<tool_call>",
        call_end="</tool_call>",
        inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        needs_call_end=True,
    ),
    "granite": TaggedFormat(calls.json_calls, "<|tool_call|>"),
}
HARMONY = "openai"
RESPONSE_TEMPLATE = "transformers"  # the tokenizer's own `response_template`
FORMATS = (*TAGGED_FORMATS, HARMONY, RESPONSE_TEMPLATE)

# The texts that a chat template holds if it is in a format. The first format that fits is taken.
_SIGNS = {
    HARMONY: ("<|channel|>", "<|message|>"),
    "qwen3_xml": ("<tool_call>", "<function="),
    "glm45": ("<tool_call>", "<arg_key>"),
    "hermes": ("<tool_call>",),
    "mistral": ("[TOOL_CALLS]",),
    "deepseek_v3": ("<｜tool▁calls▁begin｜>",),
    "granite": ("<|tool_call|>", "<|start_of_role|>"),
    "llama3_json": ("<|start_header_id|>", "ipython"),
}


def format_of_template(template: str) -> str | None:
    """Name the format in which a chat template writes tool calls, or return None if it is none of ours."""
    return next((name for name, signs in _SIGNS.items() if all(sign in template for sign in signs)), None)
