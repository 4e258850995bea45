"""A module's tensors by name, and rules that place them."""
