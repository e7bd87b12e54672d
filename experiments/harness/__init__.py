"""What the experiments run on: one runner, one timer, and the tables and plots of a record."""
