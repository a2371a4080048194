"""The alternating least-squares solver that the NMF and Doppler fits share.

- `.terms` defines a `Model`: a sum of terms, each of which is linear in its per-pixel amplitudes.
  `.line_model` defines the term that holds the factors, and `.baseline_term` that of the baseline.
- `.amplitudes` solves for the amplitudes of one block of pixels.
- `.loop` alternates between the amplitudes and the shared parameters until chi2 converges.
- `.spectral_constraints` updates spectra under the user's constraints, and `.spectral_support`
  finds the channels in which they are significant.
- `.options` and `.initial_guesses` provide the inputs of a fit; `.segment_fit` holds its output.
"""
