"""Conversion between plain arrays and cubes, headers, coordinates, regions and line lists.

The workarounds for spectral-cube, regions and wcslib are confined to this package.
"""
