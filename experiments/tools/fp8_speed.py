"""`samesum run speed --part fp8`, as `python -m samesum.experiments.fp8_speed OUT.json`."""

from samesum.experiments.speed import part_as_script

if __name__ == "__main__":
    part_as_script("fp8", "fp8_speed")
