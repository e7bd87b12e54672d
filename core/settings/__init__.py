"""The checked choices of a run: how the model is laid out on its ranks, and how prompts are continued."""
