"""Requests, their pages in the KV cache, and the steps in which they run."""
