"""torch optimizers on the `optimizer` op."""
