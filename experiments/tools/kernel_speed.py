"""`samesum run speed --part kernels`, as `python -m samesum.experiments.kernel_speed OUT.json`."""

from samesum.experiments.speed import part_as_script

if __name__ == "__main__":
    part_as_script("kernels", "kernel_speed")
