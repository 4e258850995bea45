"""Predicted time, traffic and memory."""
