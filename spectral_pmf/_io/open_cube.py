"""Reading of cubes and their uncertainties from FITS, GILDAS and CASA files."""

import lzma
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import dask.array as da
import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.nddata import InverseVariance, NDUncertainty, StdDevUncertainty, VarianceUncertainty
from astropy.utils.exceptions import AstropyWarning
from astropy.wcs import WCS, FITSFixedWarning
from astropy.wcs.utils import pixel_to_pixel
from scipy.interpolate import make_interp_spline
from spectral_cube import DaskSpectralCube, SpectralCube, VaryingResolutionSpectralCube
from spectral_cube.io.class_lmv import read_lmv_tofits
from spectral_cube.masks import LazyMask

from .._runtime import lock_warning_filters, warn_caller
from .._typing import Array
from ..exceptions import HeaderWarning
from .beams import read_beam_table, read_header_beam
from .cube_internals import get_stored_header
from .headers import repair_header
from .spectral_axis import SpectralAxis, with_step_in_cdelt
from .tabular_axis import TabularCube, is_tabular, make_tabular_wcs
from .units import parse_bunit, parse_unit

# astropy loads a scaled-integer image whole, so a larger one is read in sections through dask.
MAX_EAGER_SCALED_VOXELS = 2**25
# Coordinates that differ by less than this fraction of a pixel or channel refer to the same one.
SAME_PIXEL_TOLERANCE = 0.25
GILDAS_SUFFIXES = (".lmv", ".lmv-clean", ".gdf")

# Maps an extension's EXTNAME, ESO's HDUCLAS3 or astropy's UTYPE to the power of sigma it stores.
_SIGMA_POWERS = {
    **dict.fromkeys("ERR ERROR ERRORS SIGMA NOISE RMS UNCERT RMSE STDDEVUNCERTAINTY".split(), 1),
    **dict.fromkeys("VAR VARIANCE STAT MSE VARIANCEUNCERTAINTY".split(), 2),
    **dict.fromkeys("IVAR INVVAR INVMSE INVERSEVARIANCE".split(), -2),
}
_UNCERTAINTY_CLASSES = {1: StdDevUncertainty, 2: VarianceUncertainty, -2: InverseVariance}
_WCS_KEYWORD_PREFIXES = tuple(
    "WCSAXES CTYPE CUNIT CRVAL CRPIX CROTA CD PC PV PS REST SPECSYS RADESYS EQUINOX VELREF".split()
)


@lock_warning_filters()
def read_cube(path: str | os.PathLike, hdu: int | str | None = None) -> Any:
    """Read a cube, repairing headers that ``SpectralCube.read`` rejects or misinterprets.

    The cube may be in any extension, and its axes, units and beam may have non-standard
    spellings. A large file of scaled integers stays on disk. Every assumption is reported in a
    `~spectral_pmf.exceptions.HeaderWarning`.

    Parameters
    ----------
    path : path-like
        A FITS file, a GILDAS ``.lmv`` file, or a CASA image.
    hdu : int or str, optional
        The index or name of the extension. The default is the first that contains a cube.

    Returns
    -------
    `~spectral_cube.SpectralCube`
        Or its dask or varying-resolution variant. Of several Stokes planes, I is returned.

    Examples
    --------
    >>> cube = spectral_pmf.read_cube("muse.fits", hdu="DATA")  # doctest: +SKIP
    """
    path = Path(path).expanduser()
    if path.is_dir():
        if not (path / "table.dat").exists():
            raise OSError(f"{path} is a directory, but not a CASA image. Give the path of a cube.")
        return SpectralCube.read(str(path), format="casa_image")
    with open_images(path) as hdus:
        index = _select_image(hdus, hdu, path, min_ndim=3)
        header = repair_header(_merge_inherited_cards(hdus, index))
        wcs = _parse_wcs(header, hdus, path)
        layout = _AxisLayout.from_wcs(wcs, hdus[index].shape)
        data = _read_data(hdus, index, path, layout)
        beams = read_beam_table(hdus["BEAMS"], layout.stokes_index) if "BEAMS" in hdus else None
    return _build_cube(data, wcs, header, beams)


@lock_warning_filters()
def read_uncertainty(path: Path, hdu: int | str | None, cube: Any) -> NDUncertainty:
    """Read an image of uncertainties, with the axis order and the extent of ``cube``.

    Parameters
    ----------
    path : `~pathlib.Path`
        A FITS or GILDAS file.
    hdu : int, str or None
        The extension. None selects the first that is labelled as an uncertainty, or else the
        first image.
    cube : `~spectral_cube.SpectralCube`
        The cube that the uncertainties belong to. It may be a cutout of the image. Its header
        gives the axis order of an image that has no CTYPE cards.

    Returns
    -------
    `~astropy.nddata.NDUncertainty`
        A spectrum, map or cube of standard deviations, variances or inverse variances, according
        to the extension's label.
    """
    cube_header = get_stored_header(cube)
    with open_images(path) as hdus:
        names = [image.name for image in hdus if image.is_image and _get_sigma_power(image.header)]
        index = _select_image(hdus, names[0] if hdu is None and names else hdu, path, min_ndim=1)
        header = _merge_inherited_cards(hdus, index)
        data = hdus[index].data
        has_wcs = any(header.get(f"CTYPE{axis}") for axis in range(1, data.ndim + 1))
        if np.count_nonzero(np.array(data.shape) > 1) == 2 and data.size < cube.size:
            data = data.squeeze()
        if data.ndim >= 3 and (has_wcs or _get_image_shape(cube_header) == data.shape):
            with lock_warning_filters(
                HeaderWarning
            ):  # reading the cube has issued the same warnings
                axes_header = header if has_wcs else _strip_table_cards(cube_header)
                wcs = _parse_wcs(repair_header(axes_header), hdus, path)
                data = _AxisLayout.from_wcs(wcs, data.shape).extract_cube(data)
                if has_wcs and data.shape != cube.shape:
                    data = data[_find_cutout_slices(cube, wcs, data.shape)]
                elif has_wcs and _is_reversed(wcs.sub([wcs.wcs.spec + 1]), cube.wcs.sub([3])):
                    raise ValueError(
                        f"The spectral axis of {path} is reversed relative to the cube's. Read "
                        "the errors as a cube, and pass errors[::-1]."
                    )
        elif data.ndim == 2 and _is_latitude_first(header if has_wcs else cube_header):
            data = data.T
    unit = parse_bunit(str(header.get("BUNIT", "")))
    return _UNCERTAINTY_CLASSES[_get_sigma_power(header) or 1](
        data if data.ndim == 3 else data.squeeze(), unit=None if unit == u.one else unit, copy=False
    )


def contains_cube(path: Path) -> bool:
    """Return whether ``path`` has an image of three or more axes and is not a result file."""
    try:
        with open_images(path) as hdus:
            return "PMFVERS" not in hdus[0].header and bool(_find_images(hdus, min_ndim=3))
    except OSError:
        return False


@contextmanager
def open_images(path: Path) -> Iterator[fits.HDUList]:
    """Open the FITS or GILDAS file ``path``, and yield its HDUs.

    Errors from a corrupt file become an `OSError`, including those raised in the ``with`` block.
    """
    path.stat()  # a missing file raises FileNotFoundError, and is not reported as corrupt
    try:
        with lock_warning_filters(
            AstropyWarning
        ):  # astropy warns of truncation, which is an error below
            if path.suffix.lower() in GILDAS_SUFFIXES:
                hdus = _read_gildas(path)
            else:
                hdus = fits.open(path, "denywrite", lazy_load_hdus=False)
        with hdus:
            yield hdus
    except PermissionError:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError, BadZipFile, fits.VerifyError) as error:
        raise OSError(
            f"{path} is not a FITS file, or is truncated or corrupt. Check the path, or copy the "
            "file again."
        ) from error


class CubeFile(NamedTuple):
    """A hashable reference to a cube's file, which any worker on the same file system can open."""

    path: Path
    mtime_ns: int  #: modification time; it invalidates cached readers when the file is rewritten

    @classmethod
    def from_path(cls, path: str | os.PathLike) -> CubeFile:
        """Return the reference to ``path``, with its absolute path and modification time."""
        path = Path(path).expanduser().resolve()
        return cls(path, path.stat().st_mtime_ns)

    def read(self) -> Any:
        """Read the file with `read_cube`."""
        return read_cube(self.path)


class _FullMatrixWCS(WCS):
    """A WCS that writes PC3_3 for a rotated map even if it is 1, as CASA does."""

    def to_header(self, relax: Any = None, key: Any = None) -> fits.Header:
        """Return the header of `astropy.wcs.WCS.to_header`, with PC3_3 if it has PC1_2."""
        header = super().to_header(relax or False, key)
        if self.naxis == 3 and "PC1_2" in header:
            header.setdefault("PC3_3", 1.0)
        return header


class _AxisLayout(NamedTuple):
    """The index and transposition that turn a FITS image into a (channels, rows, columns) array."""

    view: tuple[Any, ...]  #: a full slice for each of the cube's axes; a plane index for the others
    order: tuple[int, ...]  #: the permutation of the three remaining axes
    stokes_index: int  #: the index of the selected polarisation plane

    @classmethod
    def from_wcs(cls, wcs: WCS, shape: tuple[int, ...]) -> _AxisLayout:
        """Return the layout of an image with coordinates ``wcs`` and numpy shape ``shape``."""
        wcs_axes = wcs.wcs.spec, wcs.wcs.lat, wcs.wcs.lng
        cube_axes = [len(shape) - 1 - axis for axis in wcs_axes]
        if min(*cube_axes, *wcs_axes) < 0:
            ctypes = ", ".join(repr(ctype) for ctype in list(wcs.wcs.ctype)[: len(shape)])
            raise ValueError(
                f"The axes are {ctypes}; expected two celestial axes and a spectral axis. Correct "
                "the CTYPE cards, or fit the plain array with spectral_pmf.factorize."
            )
        planes = {
            axis: _select_plane(wcs.sub([len(shape) - axis]), size)
            for axis, size in enumerate(shape)
            if axis not in cube_axes
        }
        view = tuple(planes.get(axis, slice(None)) for axis in range(len(shape)))
        order = tuple(sorted(cube_axes).index(axis) for axis in cube_axes)
        return cls(view, order, max(planes.values(), default=0))

    def extract_cube(self, image: Array) -> Array:
        """Return the (channels, rows, columns) view of ``image``."""
        return image[self.view].transpose(self.order)


def _select_plane(wcs: WCS, size: int) -> int:
    """Return the index of Stokes I on an extra axis of length ``size``, or 0 if it has none."""
    ctype = wcs.wcs.ctype[0]
    stokes_codes = np.rint(wcs.wcs_pix2world(np.arange(size), 0)[0])
    if ctype == "STOKES" and 1 in stokes_codes:
        return int(np.argmax(stokes_codes == 1))
    if size > 1:
        warn_caller(
            f"The axis '{ctype}' has {size} planes, and none is Stokes I. The first plane is "
            "read; to use another, save it as a separate cube.",
            HeaderWarning,
        )
    return 0


def _find_images(hdus: fits.HDUList, min_ndim: int) -> list[int]:
    """Return the indices of the image HDUs that have at least ``min_ndim`` axes."""
    return [index for index, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) >= min_ndim]


def _select_image(hdus: fits.HDUList, hdu: int | str | None, path: Path, min_ndim: int) -> int:
    """Return the index of the image ``hdu``, which must have at least ``min_ndim`` axes.

    ``hdu`` is an index, a name in any case, or None for the first such image. ``path`` is used
    in error messages.
    """
    indices = _find_images(hdus, min_ndim)
    expected = "a cube" if min_ndim == 3 else "an image"
    if not indices:
        raise ValueError(f"No extension of {path} is {expected}. Check that it is the right file.")
    index_by_key = {key: index for index in indices[::-1] for key in (index, hdus[index].name)}
    key = hdu.upper() if isinstance(hdu, str) else hdu
    if key is not None and key not in index_by_key:
        choices = ", ".join(f"{index} ({hdus[index].name})" for index in indices)
        raise ValueError(f"Extension {hdu!r} of {path} is not {expected}. Choose from: {choices}.")
    return indices[0] if key is None else index_by_key[key]


def _get_sigma_power(header: fits.Header) -> int | None:
    """Return the power of sigma (1, 2 or -2) that an extension stores; None if it is unlabelled."""
    labels = (str(header.get(key, "")).upper() for key in ("UTYPE", "HDUCLAS3", "EXTNAME"))
    return next((_SIGMA_POWERS[label] for label in labels if label in _SIGMA_POWERS), None)


def _merge_inherited_cards(hdus: fits.HDUList, index: int) -> fits.Header:
    """Return a copy of the header of ``hdus[index]``, completed from the data extension.

    The data extension is the first image of the same shape. A header without CTYPE1 inherits its
    WCS cards. An uncertainty whose BUNIT is missing, unknown or a copy of the data's gets the
    data's unit raised to the power of sigma that it stores.
    """
    header = hdus[index].header.copy()
    parent = next(hdu for hdu in hdus if hdu.is_image and hdu.shape == hdus[index].shape).header
    if not header.get("CTYPE1"):
        wcs_cards = [card for card in parent.cards if card[0].startswith(_WCS_KEYWORD_PREFIXES)]
        header.update(fits.Header(wcs_cards))
    power = _get_sigma_power(header)
    parent_unit = parse_unit(str(parent.get("BUNIT", "")))
    unit = parse_unit(str(header.get("BUNIT", "")))
    if power and parent_unit and parent is not hdus[index].header and unit in (None, parent_unit):
        header["BUNIT"] = (parent_unit**power).to_string()
    return header


def _find_cutout_slices(cube: Any, wcs: WCS, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the slices of an image that cover the same voxels as ``cube``.

    ``wcs`` and ``shape``, which is (channels, rows, columns), describe the image. If ``cube`` is
    not a contiguous cutout of it, the slices select the whole image.
    """
    image_frequencies = SpectralAxis(wcs.sub([wcs.wcs.spec + 1]), shape[0], u.one).as_type("FREQ")
    cube_frequencies = SpectralAxis(cube.wcs.sub([3]), cube.shape[0], u.one).as_type("FREQ")
    if len(image_frequencies) < 2:
        return np.s_[:, :, :]
    order = np.argsort(image_frequencies)
    channels = make_interp_spline(image_frequencies[order], order, 1)(cube_frequencies)
    celestial = wcs.sub([wcs.wcs.lng + 1, wcs.wcs.lat + 1])
    rows, columns = (np.arange(size) for size in cube.shape[1:])
    x = pixel_to_pixel(cube.wcs.celestial, celestial, columns, 0 * columns)[0]
    y = pixel_to_pixel(cube.wcs.celestial, celestial, 0 * rows, rows)[1]
    slices = [_convert_to_slice(pixels, size) for pixels, size in zip((channels, y, x), shape)]
    return np.s_[:, :, :] if None in slices else tuple(filter(None, slices))


def _convert_to_slice(positions: Array, size: int) -> slice | None:
    """Return the slice, with a step of 1 or -1, whose indices match the fractional ``positions``.

    Return None if a position is not within `SAME_PIXEL_TOLERANCE` of its index, or is outside an
    axis of length ``size``.
    """
    step = 1 if positions[-1] >= positions[0] else -1
    indices = np.rint(positions[0]) + step * np.arange(len(positions))
    is_in_bounds = indices.min() >= 0 and indices.max() < size
    if not (is_in_bounds and np.abs(positions - indices).max() < SAME_PIXEL_TOLERANCE):
        return None
    stop = int(indices[-1]) + step
    return slice(int(indices[0]), None if stop < 0 else stop, step)


def _is_reversed(first: WCS, second: WCS) -> bool:
    """Return whether two one-dimensional WCS have equivalent units and steps of opposite sign."""
    steps = [np.diff(wcs.wcs_pix2world([0, 1], 0)[0]) for wcs in (first, second)]
    return bool(first.wcs.cunit[0].is_equivalent(second.wcs.cunit[0]) and np.prod(steps) < 0)


def _get_image_shape(header: fits.Header) -> tuple[int, ...]:
    """Return the NAXISn values of ``header`` in numpy order."""
    return tuple(header.get(f"NAXIS{axis}") for axis in range(header.get("NAXIS", 0), 0, -1))


def _is_latitude_first(header: fits.Header) -> bool:
    """Return whether the first celestial axis of ``header`` is a declination or latitude."""
    ctypes = [str(header.get(f"CTYPE{axis}", ""))[:4] for axis in range(1, 5)]
    celestial = [name for name in ctypes if name[:2] == "RA" or name[1:] in ("EC-", "LON", "LAT")]
    return bool(celestial) and celestial[0][1:] in ("EC-", "LAT")


def _strip_table_cards(header: fits.Header) -> fits.Header:
    """Return a copy of ``header`` without references to a coordinate table (-TAB).

    spectral-cube parses a cube's header in every operation, with no access to the table.
    """
    header = header.copy()
    for key, ctype in header["CTYPE*"].items():
        if str(ctype).endswith("-TAB"):
            header[key] = ctype[:4]
    del header["PS?_*"]
    return header


def _parse_wcs(header: fits.Header, hdus: fits.HDUList, path: Path) -> WCS:
    """Return the WCS of ``header``, whose coordinate tables, if any, are in ``hdus``.

    Raise a `ValueError` that names ``path`` if the WCS is invalid or has distortions.
    """
    if any(key in header for key in ("A_ORDER", "CPDIS1", "D2IMDIS1")):
        raise ValueError(
            f"{path} has SIP or table distortions, which spectral-cube does not support. "
            "Reproject the cube, or delete the A_*, B_* and CPDIS* cards if they are negligible."
        )
    try:
        with lock_warning_filters(FITSFixedWarning):
            wcs = _FullMatrixWCS(header, hdus)
        wcs.wcs.set()
    except (ValueError, KeyError, MemoryError) as error:
        reason = " ".join(line for line in str(error).splitlines() if "ERROR" not in line)
        raise ValueError(f"The WCS of {path} is invalid: {reason} Correct its header.") from error
    return wcs


def _read_data(hdus: fits.HDUList, index: int, path: Path, layout: _AxisLayout) -> Any:
    """Return the (channels, rows, columns) data of ``hdus[index]``, arranged by ``layout``.

    A large image of scaled integers is returned as a dask array that reads from ``path``.
    """
    header = hdus[index].header
    is_scaled = header.get("BSCALE", 1) != 1 or header.get("BZERO", 0) != 0 or "BLANK" in header
    if is_scaled and header["BITPIX"] > 0 and np.prod(hdus[index].shape) > MAX_EAGER_SCALED_VOXELS:
        reader = _SectionReader(path, index, hdus[index].shape, layout)
        return da.from_array(reader, (-1, "auto", -1), name=False, meta=np.empty((0,) * 3, "f4"))
    try:
        return layout.extract_cube(hdus[index].data)
    except (TypeError, ValueError) as error:  # a truncated file gives "buffer is too small"
        raise EOFError from error


class _SectionReader:
    """A (channels, rows, columns) array-like that reads and scales image sections on demand."""

    ndim = 3
    dtype = np.dtype(np.float32)

    def __init__(self, path: Path, index: int, shape: tuple[int, ...], layout: _AxisLayout) -> None:
        """Refer to HDU ``index`` of ``path``, whose image has the numpy shape ``shape``."""
        self.path = path
        self.index = index
        self.layout = layout
        self.shape = layout.extract_cube(np.broadcast_to(0, shape)).shape

    def __getitem__(self, cube_view: tuple[slice, ...]) -> Array:
        """Read the voxels in ``cube_view``, the slices of the channels, rows and columns."""
        view = self.layout.view
        slices = iter(cube_view[axis] for axis in np.argsort(self.layout.order))
        section = [next(slices) if key == slice(None) else slice(key, key + 1) for key in view]
        with fits.open(self.path) as hdus:
            values = np.asarray(hdus[self.index].section[tuple(section)], self.dtype)
        section_view = tuple(key if key == slice(None) else 0 for key in view)
        return values[section_view].transpose(self.layout.order)


def _build_cube(data: Any, wcs: WCS, header: fits.Header, beams: fits.FITS_rec | None) -> Any:
    """Return a cube of the spectral-cube class that suits the data, spectral axis and beams.

    Parameters
    ----------
    data : ndarray or dask array, shape (channels, rows, columns)
        The scaled data.
    wcs : `~astropy.wcs.WCS`
        The coordinates of all axes of the image, in the file's order.
    header : `~astropy.io.fits.Header`
        The repaired header of the image.
    beams : `~astropy.io.fits.FITS_rec` or None
        The beam of each channel, from `read_beam_table`.
    """
    spectral_axis = wcs.wcs.spec + 1
    wcs = with_step_in_cdelt(wcs.sub([wcs.wcs.lng + 1, wcs.wcs.lat + 1, spectral_axis]))
    options: dict[str, Any] = {"beam": read_header_beam(header)}
    header = _strip_table_cards(header)
    for key in ("BSCALE", "BZERO", "BLANK", "BMAJ", "BMIN", "BPA"):
        header.remove(key, ignore_missing=True)
    if wcs.wcs.ctype[2][:4] in ("WAVN", "ENER"):  # spectral-cube supports these in SI units only
        header.remove(f"CUNIT{spectral_axis}", ignore_missing=True)
    header["BUNIT"] = parse_bunit(str(header.get("BUNIT", ""))).to_string("fits")
    cube_class: Any = DaskSpectralCube if isinstance(data, da.Array) else SpectralCube
    if is_tabular(wcs):
        coordinates = wcs.sub([3]).wcs_pix2world(np.arange(len(data)), 0)[0]
        cube_class = TabularCube
        wcs = make_tabular_wcs(wcs, coordinates * wcs.wcs.cunit[2])
    elif beams is not None:
        cube_class = VaryingResolutionSpectralCube
        options = {"beam_table": beams}
    if isinstance(data, da.Array) and cube_class is not DaskSpectralCube:
        data = data.compute()
    meta = {"BUNIT": header["BUNIT"]} if header["BUNIT"] else {}
    with lock_warning_filters(FITSFixedWarning):
        mask = LazyMask(np.isfinite, data=data, wcs=wcs)
        return cube_class(data, wcs, mask, meta=meta, header=header, **options)


def _read_gildas(path: Path) -> fits.HDUList:
    """Read the GILDAS image ``path``, with the header that GILDAS's FITS export would write."""
    try:
        with path.open("rb") as file, lock_warning_filters(UserWarning):
            image = read_lmv_tofits(file)
    except Exception as error:  # the reader raises many exception types
        raise ValueError(
            f"{path} cannot be read as a GILDAS cube. Convert it with GILDAS's FITS command."
        ) from error
    header = image.header
    # spectral-cube starts reading the data of the old format one value early. The header of that
    # format has 128 words, and word 41 is the blanking value.
    if "REFFREQ" in header:
        words = np.fromfile(path, "<f4", 128 + image.data.size)
        image.data = np.where(words == words[41], np.nan, words)[128:].reshape(image.data.shape)
    header.update({key: np.degrees(float(header.get(key, 0))) for key in ("BMAJ", "BMIN", "BPA")})
    header["OBJECT"] = header.get("OBJECT", header.get("OBJNAME", ""))
    header["RESTFRQ"] = 1e6 * header.get("REFFREQ", header.get("FREQ", 0.0))
    for key, ctype in header["CTYPE*"].items():
        header[key] = "VRAD" if ctype.startswith("VELO") else ctype.replace("-AZP", "-ARC")
    return fits.HDUList([image])
