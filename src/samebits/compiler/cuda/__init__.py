"""PTX for NVIDIA GPUs, from the same lowering and the same tiles as the CPU's code."""
