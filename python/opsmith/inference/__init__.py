"""Runs transformers' GPT-2, Llama, Mistral and Qwen models on the `transformer_inference` op."""

from opsmith.inference.engine import Engine, init_inference

__all__ = ["Engine", "init_inference"]
