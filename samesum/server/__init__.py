"""OpenAI's API, as vLLM speaks it, over the engine.

`protocol` turns a request's JSON into the engine's requests and their results into JSON, and needs no web framework.
The other modules put that on HTTP, and need the extra `server`.
"""
