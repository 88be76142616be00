"""`opsmith report`, and the builder's choice of tools, as a user meets them."""
