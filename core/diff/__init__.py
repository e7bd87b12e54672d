"""Where two runs part: recorded activations, and files of logprobs."""
