"""The KV cache, and the forms in which transformers passes it around."""
