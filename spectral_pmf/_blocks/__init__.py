"""Chunked reading of cubes, and execution of functions on blocks in threads or on a cluster."""
