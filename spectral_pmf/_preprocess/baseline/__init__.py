"""Selection and initial fit of the baseline: polynomials, standing waves and empirical spectra.

`.principal_spectra` reduces a sample to a few spectra of high S/N, in which `.selection` finds the
line-free channels. `.design` chooses the basis functions, and `.fitting` fits them to each pixel.
`.initial_fit` is the entry point.
"""
