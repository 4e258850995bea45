"""Each pass changes a `Program` in place. `compiler.py` lists them."""
