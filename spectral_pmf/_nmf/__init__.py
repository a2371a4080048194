"""Positive matrix factorization with fixed profiles (Juvela, Lehtinen & Paatero 1996).

The data X hold one spectrum per pixel, and S holds their errors. For a given rank, the method finds
the amplitudes G >= 0 and the spectra F >= 0 that minimize::

    chi2 = sum over pixels i and channels c of ((X[c, i] - sum_k G[k, i] F[k, c]) / S[c, i])^2

This is weighted non-negative matrix factorization (NMF; Paatero & Tapper 1994). F is (rank,
channels) and G is (rank, pixels), the transpose of the paper's G. A `Dataset` provides X and S. The
steps of the method, in order, are in these modules:

1. **Rank.** `.singular_values` computes the singular values of X / S, the paper's scree line, and
   the level that noise reaches. `.rank` recommends a rank from them.
2. **Initialization.** chi2 has local minima. `.sketch` compresses the data to a small matrix, and
   `.initialization` factorizes that from many starts.
3. **Minimization.** `.model` defines `NMFModel`, with the normal equations of G and the update of
   F. `.optimize` minimizes chi2 on all the data, by alternating between the two in
   `.._solver.loop`. Its `optimize_nmf` is the entry point.
4. **Rotation.** For an invertible M, the spectra M F and the amplitudes inv(M).T G fit equally
   well, so only non-negativity and the user's constraints restrict M. `.rotation_cost` computes the
   increase of chi2 that they cause, and `.rotation` searches the rotations that the noise allows.
5. **Bias and errors.** `.debias` removes the positive bias of the noise in F. `.noise_sketch` draws
   the simulated observations from which the errors are estimated.

`.._pipeline.nmf` runs these steps. The paper's central velocities and velocity gradient are derived
from the finished fit, in `.._products.kinematics`.
"""
