"""The `Program` that the passes work on."""
