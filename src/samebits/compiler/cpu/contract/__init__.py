"""Contractions on the CPU. A plan is for given weights. A kernel serves any shapes and values."""
