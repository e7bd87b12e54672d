"""The Triton kernels, and the launchers through which `ops` calls them.

A launcher allocates its results, chooses a grid and calls `launcher.run`. It passes the kernel's arguments by position,
because keywords would slow every launch. A kernel's parameters in capitals are known at compile time, and so is whether
an argument is None. "The dtype" is that of the model's activations.

The order of the statements in a kernel reaches its machine code, so moving one can change its speed.
"""
