"""`samesum run speed --part decode`, as `python -m samesum.experiments.decode_speed OUT.json`."""

from samesum.experiments.speed import part_as_script

if __name__ == "__main__":
    part_as_script("decode", "decode_speed")
