"""Prompts, and the steps that they are batched into."""
