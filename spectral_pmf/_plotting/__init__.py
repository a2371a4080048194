"""Figures. This package is imported on first use, since matplotlib is slow to load."""
