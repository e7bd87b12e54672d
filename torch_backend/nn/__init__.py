"""The public layers."""
