"""Measurements of a fitted model: fluxes, errors, fields, significance and denoised data."""
