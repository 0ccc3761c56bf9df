"""Ways to run a graph. Nothing here knows a dialect."""
