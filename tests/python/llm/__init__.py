"""Tests of opsmith.LLM."""
