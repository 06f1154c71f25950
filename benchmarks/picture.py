"""Draws the pictures of the README and the manual."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jrbm
from benchmarks import solvable
from benchmarks.harness import reference


def filled_digits(params, digits):
    """Digits, their upper halves, and the exact means of the rest."""
    digits, top = digits[::700][:14], np.arange(784) < 392
    seen = np.where(top, digits, np.nan)
    figure, ax = plt.subplots(figsize=(8, 1.8), layout="constrained")
    jrbm.plot.samples([digits, seen, jrbm.impute(params, seen, top)], columns=14, ax=ax)
    figure.savefig("docs/filled-digits.png", dpi=110)


def _heat_capacity(side, betas):
    bonds = solvable.ising_torus(side, 1.0)[0].weights / 4

    def log_z(beta):
        params, offset = jrbm.from_spins(beta * bonds, *jnp.zeros((2, len(bonds))))
        return jrbm.log_partition(params) + offset

    return betas**2 * jax.lax.map(jax.hessian(log_z), betas) / side**2


def questions(params, digits):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    temperatures = np.linspace(1, 5, 81)
    for side in (4, 6):
        left.plot(
            temperatures, _heat_capacity(side, 1 / temperatures), label=f"{side}×{side} torus"
        )
    left.axvline(2 / np.arcsinh(1), color="grey", linestyle=":", label="critical point")
    left.set(xlabel="temperature", ylabel="heat capacity for each spin")
    left.legend()
    pairs = np.triu_indices(784, 1)
    found = np.cov(digits.T)[pairs], np.asarray(jrbm.covariance(params))[pairs]
    figure.colorbar(right.hexbin(*found, gridsize=60, bins="log"), label="pairs of pixels")
    right.axline((0, 0), slope=1, color="grey", linestyle=":")
    right.set(xlabel="covariance in the data", ylabel="covariance in the model")
    figure.savefig("docs/questions.png", dpi=110)


if __name__ == "__main__":
    for draw in (filled_digits, questions):
        model = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
        draw(model, np.load(reference("mnist_test.npy")))
