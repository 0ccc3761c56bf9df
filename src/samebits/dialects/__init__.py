"""One file per runtime, holding its arithmetic and nothing else."""
