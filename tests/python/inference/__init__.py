"""Black-box tests of `opsmith.init_inference`, with stock transformers as the reference."""
