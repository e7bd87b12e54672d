"""A training step on one rank: autograd through the engine's own layers, with fp32 gradients, and AdamW."""
