"""The four ops of DeepSpeed's inference v2 (FastGen), and the changes to its Python: docs/deepspeed.md."""
