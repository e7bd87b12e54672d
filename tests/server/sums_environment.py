"""An environment of `verifiers` with one tool. It runs in that package's own venv, and only on this machine.

As a program it is the tool's server, which `verifiers` starts.
"""

import asyncio
import json

import verifiers.v1 as vf


class Adder(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)


class SumTask(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.ToolsetConfig())]

    @vf.reward
    async def states_the_sum(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == "The sum is 5.")


async def _rollout(base_url, model):
    config = vf.AgentConfig.model_validate(
        {
            "model": model,
            "client": {"type": "eval", "base_url": base_url, "api_key_var": "SERVER_KEY"},
            "runtime": {"type": "subprocess"},  # the default is a hosted sandbox
            "harness": {"id": "null"},
            "sampling": {"max_tokens": 32},
            "max_turns": 4,
        }
    )
    async with vf.Agent(config) as agent:
        return await agent.run(SumTask(vf.TaskData(idx=0, prompt="What is 2 + 3?")))


def main(base_url, model):
    """Run one rollout against a server, and print what happened."""
    trace = asyncio.run(_rollout(base_url, model))
    summary = {
        "errors": list(map(str, trace.errors)),
        "turns": trace.num_turns,
        "tool_replies": [message.content for message in trace.tool_messages],
        "reward": trace.reward,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    Adder.run()
