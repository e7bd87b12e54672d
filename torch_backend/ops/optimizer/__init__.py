"""The optimiser's ops, on flat fp32 tensors."""
