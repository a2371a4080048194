"""Numerical routines on plain arrays, independent of cubes and models."""
