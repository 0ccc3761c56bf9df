"""The nests of the layers without weights: reductions over windows, and moves of pieces."""
