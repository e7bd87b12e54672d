"""Benchmarks and recordings, with one timer and one record format."""
