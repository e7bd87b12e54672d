"""The engine's steps on one rank: their inputs, CUDA graphs, sampling and recording."""
