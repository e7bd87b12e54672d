"""The optimiser's ops, which work on flat fp32 tensors."""
