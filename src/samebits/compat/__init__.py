"""Drop-in modules: each runtime's own names, arguments and defaults, for any supported array.

Only `gguf` imports its namesake. Quantized results are plain integer arrays.
"""
