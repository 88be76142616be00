"""Loops for speech models."""
