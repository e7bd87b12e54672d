"""The collectives as ops. An op's arguments are plain values, so it takes its group and its order by name."""
