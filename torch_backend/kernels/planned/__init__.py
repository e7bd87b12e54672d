"""Decode attention that follows a plan of `core.scheduling.decode_plans`, and so reads a shared page once.

The kernels store each segment's state as plain decode's do, with the same bits, and `kernels.segments` folds those.
"""
