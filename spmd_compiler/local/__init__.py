"""Code that runs on one rank's shards. It is traced into the local graph."""
