"""The ops on a CPU, in the `exact` arithmetic."""
