"""The command line. It loads torch and JAX only when a command needs them."""
