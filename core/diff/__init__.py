"""Where two runs diverge: recorded activations, and files of logprobs."""
