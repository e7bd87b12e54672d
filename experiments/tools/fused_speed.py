"""`samesum run speed --part fused`, as `python -m samesum.experiments.fused_speed OUT.json`."""

from samesum.experiments.speed import part_as_script

if __name__ == "__main__":
    part_as_script("fused", "fused_speed")
