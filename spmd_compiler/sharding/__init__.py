"""How a tensor lies on a mesh, and the ways from one layout to another."""
