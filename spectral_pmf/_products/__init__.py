"""The tables, maps, cubes and notes that are derived from a `CubeFit`, with units and WCS."""
