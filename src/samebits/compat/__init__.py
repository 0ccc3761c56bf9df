"""Drop-in modules: each runtime's own names, arguments and defaults, for any supported array.

None of them imports its runtime. Quantized results are plain integer arrays.
"""
