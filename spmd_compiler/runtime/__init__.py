"""What runs on every call: between DTensors and a compiled local graph."""
