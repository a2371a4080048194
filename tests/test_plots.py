"""Test the data, axis limits and labels of the figures."""

import numpy as np
import pytest
from astropy import units as u
from astropy.visualization.wcsaxes import WCSAxes
from helpers import (
    KMS,
    draw_noise,
    get_data,
    make_cube_like,
    make_gaussian,
    make_kelvin_cube,
    make_line_pair_cube,
    stack_values,
)
from matplotlib import pyplot as plt
from regions import CirclePixelRegion, PixCoord

from spectral_pmf import PMFResult, scan_ranks
from spectral_pmf._plotting import common, sky


def get_sky_axes(figure):
    figure.canvas.draw()
    return [axes for axes in figure.axes if isinstance(axes, WCSAxes)]


def get_images(figure):
    return [axes.images[0].get_array().filled(np.nan) for axes in get_sky_axes(figure)]


def get_curve(figure, label):
    return next(
        line for axes in figure.axes for line in axes.lines if line.get_label() == label
    ).get_ydata()


def test_default_plot_shows_factor_spectra_and_maps(small_scene):
    result = make_cube_like(
        small_scene.cube, OBJECT=r"$\oops{_^$", BMAJ=0.01, BMIN=0.01, BPA=0.0
    ).pmf(3)
    figure = result.plot()
    np.testing.assert_array_equal(get_images(figure), stack_values(result.intensity_maps))
    np.testing.assert_array_equal(
        get_images(result.plot(quantity="weight")), stack_values(result.maps)
    )
    np.testing.assert_array_equal(figure.axes[0].lines[-1].get_ydata(), result.spectra[2].value)
    weights = result.maps[1].value
    dots = get_sky_axes(result.plot("dots"))[1].collections[0]
    np.testing.assert_allclose(dots.get_widths(), 0.95 * weights[weights > 0], atol=1e-6)
    with pytest.raises(ValueError, match="style"):
        result.plot("contours")


def test_all_nan_map_has_no_colorbar():
    for fill_value, colorbar_count in (1.0, 1), (np.nan, 0):
        axes = plt.figure().add_subplot()
        sky.add_colorbar(axes, axes.imshow(np.full((3, 3), fill_value)), 2)
        assert (len(axes.child_axes), len(axes.texts)) == (colorbar_count, 1 - colorbar_count)


def test_large_map_is_block_averaged():
    image = np.arange(35.0).reshape(5, 7)
    image[:2, :2] = np.nan
    binned, bin_size = sky._bin_image(image, 4)
    assert bin_size == 2
    assert np.isnan(binned[0, 0])
    assert binned[0, 1] == image[:2, 2:4].mean()
    assert binned[-1, -1] == 34


def test_doppler_plot_shows_total_and_component_maps(doppler_scene, doppler_result):
    rows = zip(
        doppler_result.intensity_maps, doppler_result.velocity_maps, doppler_result.width_maps
    )
    expected = [image.value for row in rows for image in row]
    np.testing.assert_array_equal(get_images(doppler_result.plot(factors=[0, 1])), expected)
    figure = doppler_result.plot()
    total, _, _, *component_images = get_images(figure)
    np.testing.assert_array_equal(component_images, expected)
    np.testing.assert_allclose(total, stack_values(doppler_result.intensity_maps).sum(0))
    source = int(doppler_result.table["source"][0])
    factors = np.flatnonzero(doppler_result.table["source"] == source).tolist()
    total, velocity, width = get_images(doppler_result.plot(source=source, crop=False))[:3]
    model, is_bright = doppler_result.model(factors), total > 0.5 * total.max()
    assert np.median(np.abs(velocity - model.moment1().value)[is_bright]) < 0.05
    assert np.median(np.abs(width / model.linewidth_fwhm().value - 1)[is_bright]) < 0.15
    summed_spectrum = get_data(doppler_scene.cube).sum((1, 2))
    assert np.nanmax(get_curve(figure, "Data")) == pytest.approx(summed_spectrum.max(), rel=0.02)


@pytest.fixture(scope="module")
def crowded_field():
    positions = [(20 + 11 * n, (8 + 16 * (n // 3), 8 + 16 * (n % 3))) for n in range(9)]
    clouds = sum(make_gaussian(15, channel, 2, pixel, 2) for channel, pixel in positions)
    return make_kelvin_cube(clouds + draw_noise()).pmf(doppler=True), positions


def test_many_sources_are_outlined_and_labeled_on_one_map(crowded_field):
    result, positions = crowded_field
    outline_axes, *other_axes = get_sky_axes(result.plot(crop=False))
    assert len(other_axes) == 2
    for index, (_, (y, x)) in enumerate(positions):
        outline = outline_axes.collections[2 * index].get_paths()[0].vertices
        np.testing.assert_allclose(outline.mean(0), (x, y), atol=1)
        assert outline_axes.texts[index].get_text() == str(index)


def test_source_option_crops_plot_to_that_source(crowded_field):
    result, positions = crowded_field
    figure = result.plot(source=4)
    channel, (_, x) = positions[4]
    (low, high), sky_axes = figure.axes[0].get_xlim(), get_sky_axes(figure)[0]
    assert channel - 20 < low < channel - 6 and channel + 6 < high < channel + 20
    assert np.mean(sky_axes.get_xlim()) == pytest.approx(x, abs=2)
    assert np.ptp(sky_axes.get_ylim()) < 30
    assert figure.axes[0].get_ylim()[0] < np.nanmin(get_curve(figure, "Data"))
    result.write("fit.fits")
    assert len(get_sky_axes(PMFResult.read("fit.fits").plot(source=4))) == 3
    with pytest.raises(ValueError, match="not both"):
        result.plot(source=1, factors=[0])


def test_source_option_on_nmf_fit_raises_attribute_error(small_result):
    with pytest.raises(AttributeError, match="doppler=True"):
        small_result.plot(source=0)


def test_distant_lines_get_labeled_panels_in_native_spectral_unit():
    shape = 400, 14, 14
    data = sum(
        make_gaussian(30, index, 2.5, (7, 7), 12, shape) for index in (17, 317)
    ) + draw_noise(shape)
    cube, lines = make_line_pair_cube(data, separation=300, names=["$a_", "b"])
    figure = cube.pmf(1, doppler=True, lines=lines).plot()
    figure.canvas.draw()
    for axes, name, frequency_ghz in zip(figure.axes, ["$a_", "b"], [100.0, 100.3]):
        assert [text.get_text() for text in axes.texts] == [name]
        assert np.mean(axes.get_xlim()) == pytest.approx(frequency_ghz, abs=0.003)


def test_uniform_velocity_has_minimum_color_range_and_clipped_colorbar_is_extended():
    cube = make_kelvin_cube(
        make_gaussian(50, size=30) + make_gaussian(300, position=(5, 5), size=0.5) + draw_noise()
    )
    intensity_axes, velocity_axes, _ = get_sky_axes(cube.pmf(1, doppler=True).plot())
    assert np.ptp(velocity_axes.images[0].get_clim()) == pytest.approx(0.2 * 9.42, rel=0.05)
    assert intensity_axes.images[0].colorbar.extend in ("max", "both")


def test_intensity_unit_label_keeps_km_per_s_together():
    text = common.format_unit(u.Jy / u.beam * KMS)
    assert text.index("beam") < text.index("km") < text.rindex("s^")


def test_doppler_error_plot_shows_velocity_and_width_errors(doppler_result):
    errors = doppler_result.errors(replicates=5)
    images = get_images(errors.plot())
    np.testing.assert_array_equal(images[1], errors.velocity_maps[0].value)
    np.testing.assert_array_equal(images[5], errors.width_maps[1].value)


def test_plot_crops_to_emission_unless_limits_are_given():
    result = make_kelvin_cube(
        make_gaussian(20, 40, 2, position=(12, 30), size=2) + draw_noise()
    ).pmf(1)
    spectrum_axes, sky_axes = result.plot().axes
    assert 20 < spectrum_axes.get_xlim()[0] < 34 and 46 < spectrum_axes.get_xlim()[1] < 60
    assert 15 < sky_axes.get_xlim()[0] < 26 and 16 < sky_axes.get_ylim()[1] < 28
    assert get_images(result.plot(crop=False))[0].shape == (48, 48)
    region = CirclePixelRegion(PixCoord(30, 12), 3.2)
    assert get_images(result.plot(crop=region))[0].shape == (7, 7)
    figure = plt.figure()
    options = {"velocity_range": [10, 70] * KMS, "crop": np.s_[5:20, 20:], "title": "$Mine"}
    assert result.plot(figure=figure, **options) is figure and figure.get_suptitle() == "$Mine"
    assert figure.axes[0].get_xlim() == (9.5, 70.5) and get_images(figure)[0].shape == (15, 28)
    with pytest.raises(ValueError, match="quantity"):
        result.plot(quantity="flux")


@pytest.mark.parametrize(
    ("object_name", "expected"),
    [("(16.0,-1.05) to (14.0,1.05)", ""), ("unknown", ""), ("a.fits", ""), ("M 51 (DATA)", "M 51")],
)
def test_object_keyword_is_title_only_if_it_is_a_source_name(small_scene, object_name, expected):
    assert (
        make_cube_like(small_scene.cube, OBJECT=object_name).pmf(1).plot().get_suptitle()
        == expected
    )


@pytest.mark.parametrize(("rank", "rotation_deg"), [(1, 0), (2, 85), (11, 40)])
def test_layout_fits_figure_and_labels_both_coordinates(small_scene, rank, rotation_deg):
    figure = (
        make_cube_like(small_scene.cube, CROTA2=rotation_deg, PC1_1=None, PC2_2=None)
        .pmf(rank)
        .plot()
    )
    panels = get_sky_axes(figure)
    bbox = figure.get_tightbbox()
    assert bbox.x0 >= 0 and bbox.y0 >= 0 and (bbox.max <= figure.get_size_inches()).all()
    corner_axes = min(panels, key=lambda axes: (axes.get_position().x0, axes.get_position().y0))
    label_bbox = corner_axes.get_tightbbox(figure.canvas.get_renderer())
    assert label_bbox.x0 < corner_axes.bbox.x0 - 40 and label_bbox.y0 < corner_axes.bbox.y0 - 20


@pytest.mark.parametrize("width", [None, 1])
def test_pv_plot_shows_data_model_and_residual_along_path(doppler_scene, doppler_result, width):
    endpoints = doppler_result.maps[0].wcs.pixel_to_world([2.5, 35.6], [7, 7])
    figure = doppler_result.plot_pv(endpoints[0], (35.6, 7), width=width)
    data, model, residual = (axes.collections[0].get_array() for axes in figure.axes[:3])
    np.testing.assert_allclose(data, get_data(doppler_scene.cube)[:, 7, 3:36], atol=1e-3)
    np.testing.assert_allclose(model, get_data(doppler_result.model())[:, 7, 3:36], atol=1e-3)
    assert residual.std() == pytest.approx(0.15, rel=0.05)
    assert figure.axes[0].get_xlim() == pytest.approx((0, 33 * 10 / 60), abs=0.01)
    with pytest.raises(ValueError, match="no pixel"):
        doppler_result.plot_pv((60, 60), (70, 70))


def test_residual_plot_shows_chi2_map_and_mean_normalized_residual(small_result):
    figure = small_result.plot_residuals()
    np.testing.assert_allclose(
        get_sky_axes(figure)[0].images[0].get_array(), small_result.chi2_map.value / 96
    )
    normalized_residual = get_data(small_result.residual()) / get_data(small_result.noise.cube())
    np.testing.assert_allclose(
        figure.axes[-1].lines[-1].get_ydata(), normalized_residual.mean((1, 2)), atol=1e-5
    )


def test_pixel_plot_shows_data_and_model_and_rejects_invalid_pixels(small_scene, small_result):
    figure = small_result.plot_pixel(small_scene.cube.wcs.celestial.pixel_to_world(20, 4))
    np.testing.assert_array_equal(get_curve(figure, "Data"), get_data(small_scene.cube)[:, 4, 20])
    small_result.write("fit.fits")
    model = get_curve(PMFResult.read("fit.fits").plot_pixel(20, 4), "Model")
    np.testing.assert_allclose(model, get_data(small_result.model())[:, 4, 20], atol=1e-6)
    with pytest.raises(ValueError, match="x from 0 to 25"):
        small_result.plot_pixel(4, 20)
    with pytest.raises(ValueError, match="not fitted"):
        small_scene.cube.with_mask(np.indices((18, 26))[0] > 0).pmf(1).plot_pixel(0, 0)


def test_error_rotation_range_and_rank_scan_plots_show_their_values(small_scene, small_result):
    errors = small_result.errors(replicates=5)
    np.testing.assert_array_equal(
        get_sky_axes(errors.plot())[0].images[0].get_array(), errors.intensity_maps[0].value
    )
    envelopes = small_result.rotation_range().plot().axes[0].collections
    assert (
        envelopes[0].get_paths()[0].vertices[:, 1].max()
        == small_result.rotation_range().upper[0].value.max()
    )
    scan = scan_ranks(small_scene.cube)
    np.testing.assert_array_equal(
        scan.plot([]).axes[0].lines[0].get_ydata(), scan.singular_values[:20]
    )
    assert not scan._results and len(scan.plot().axes) == 5
