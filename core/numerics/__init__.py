"""SchedulerUpdate, formats, polynomials and comparisons: everything that fixes or judges a bit."""
