"""A training step on one rank. It calls the backward ops itself, as autograd would round gradients to bf16."""
