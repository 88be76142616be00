"""Tests of `opsmith exec`."""
