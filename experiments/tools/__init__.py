"""Scripts that answer no question of their own. Each runs as `python -m samesum.experiments.NAME`."""
