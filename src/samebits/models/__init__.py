"""Whole quantized models: a reader gives a graph, which is lowered to a plan, which is run."""
