"""The one place where text becomes tokens, and tokens become text."""
