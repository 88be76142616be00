"""Takes over the `forward` of a stack and of its head, for the calls in which the kernels compute the same."""
