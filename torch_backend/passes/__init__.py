"""FX rewrites of a plain tensor-parallel graph, none of which changes a bit."""
