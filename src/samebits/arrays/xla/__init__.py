"""What XLA calls. It is loaded as soon as JAX is, so it uses only JAX's public names."""
