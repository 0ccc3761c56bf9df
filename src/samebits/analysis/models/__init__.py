"""The tools on whole models."""
