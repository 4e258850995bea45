"""What all else stands on: the error type, options, hardware profiles and stored files."""
