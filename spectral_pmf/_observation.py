"""A spectral-cube object, with the options that control how it is read."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from spectral_cube.spectral_cube import BaseSpectralCube

from ._blocks.chunk_reader import ChunkReader, replace_fill_value
from ._blocks.chunks import DEFAULT_MEMORY_BYTES, Chunks, MemoryRequirement, Resources
from ._io.cube_reader import CubeReader
from ._io.open_cube import CubeFile
from ._preprocess.dataset import Dataset
from ._typing import Array
from ._validation import as_bytes


@dataclass(frozen=True, eq=False)
class Observation:
    """A cube, with the computing resources and the sign with which it is read."""

    cube: Any
    resources: Resources
    origin: CubeFile | None = None  #: the file, if the user gave its name instead of a cube
    absorption: bool = False  #: whether the data are read with their sign inverted

    @classmethod
    def from_options(
        cls,
        cube: Any,
        memory: Any = None,
        client: Any = None,
        progress: bool = True,
        absorption: bool = False,
    ) -> Observation:
        """Validate these options of `spectral_pmf.pmf`, and open ``cube`` if it is a file name."""
        if not isinstance(absorption, bool | np.bool_):
            raise TypeError(f"absorption must be True or False; got {absorption!r}.")
        memory_bytes = DEFAULT_MEMORY_BYTES if memory is None else as_bytes(memory)
        resources = Resources(memory_bytes, client, progress)
        if client is not None and not hasattr(client, "scatter"):
            raise TypeError(
                f"client must be a dask.distributed.Client, not a {type(client).__name__}."
            )
        if isinstance(cube, str | os.PathLike):
            origin = CubeFile.from_path(cube)
            return cls(origin.read(), resources, origin, bool(absorption))
        if not isinstance(cube, BaseSpectralCube):
            raise TypeError(
                f"Expected a spectral cube or a file name, not a {type(cube).__name__}. For "
                "a Stokes cube, fit stokes.I; for a plain matrix, use spectral_pmf.factorize."
            )
        return cls(cube, resources, None, bool(absorption))

    @cached_property
    def reader(self) -> ChunkReader:
        """The reader of the cube's data, which negates them for a fit of absorption."""
        return CubeReader(self.cube, self.origin, self.absorption)

    def make_chunks(self, requirement: MemoryRequirement) -> Chunks:
        """Return the cube's chunks, cached in the memory that the fit's ``requirement`` leaves."""
        return Chunks(self.reader, self.resources, requirement, use_cache=True)

    def drop_client(self) -> Observation:
        """Return a copy without the dask client, which may be closed while a result is in use."""
        return replace(self, resources=replace(self.resources, client=None))

    def read_rows(self, rows: slice, dataset: Dataset) -> Array:
        """Read ``rows`` of the map, and subtract the baseline of ``dataset``.

        The result has the shape (channels, rows, columns), and is NaN where data are missing.
        """
        data = self.reader.read_matrix(rows).reshape(self.reader.shape[0], -1, self.reader.shape[2])
        data[np.isinf(data)] = np.nan
        data = replace_fill_value(data, dataset.noise.fill_value)
        dataset.baseline.subtract_from(data, rows)
        return data
