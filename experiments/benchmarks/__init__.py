"""Times our kernels against their baselines. A benchmark runs on a rank, checks a result, and returns a timed row."""
