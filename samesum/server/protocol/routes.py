"""The routes that generate, each with the class that reads its bodies."""

from samesum.server.protocol.calls import Call
from samesum.server.protocol.chats import ChatCall
from samesum.server.protocol.completions import CompletionCall
from samesum.server.protocol.tokens import TokenCall

CALL_BY_PATH: dict[str, type[Call]] = {
    "/v1/completions": CompletionCall,
    "/v1/chat/completions": ChatCall,
    "/inference/v1/generate": TokenCall,
}
