"""Finds the reasoning, the answer and the tool calls in what a chat model writes, whole or as it comes."""

from samesum.core.text.replies.formats import FORMATS
from samesum.core.text.replies.parser import ReplyParser, parse_reply, reply_parser
from samesum.core.text.replies.reply import Delta, ToolCall

__all__ = ["FORMATS", "Delta", "ReplyParser", "ToolCall", "parse_reply", "reply_parser"]
