"""One adapter for each array library. They find memory for kernels and know no arithmetic."""
