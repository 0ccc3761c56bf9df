"""The block nest: one lane for each block, with loops, ordered sums and records of bytes."""
