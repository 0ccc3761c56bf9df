"""Ways to run a graph: an interpreter, and code for CPUs and GPUs. None knows a dialect."""
