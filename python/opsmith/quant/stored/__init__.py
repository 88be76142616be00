"""The weights that `weights=` hands to opsmith: 16-bit or quantized, and laid out for the kernels."""
