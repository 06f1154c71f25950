"""Draws the README's picture: digits, their upper halves, and the exact means of the rest."""

import matplotlib.pyplot as plt
import numpy as np

import jrbm
from benchmarks.harness import reference

if __name__ == "__main__":
    params = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    digits, top = np.load(reference("mnist_test.npy"))[::700][:14], np.arange(784) < 392
    seen = np.where(top, digits, np.nan)
    figure, ax = plt.subplots(figsize=(8, 1.8), layout="constrained")
    jrbm.plot.samples([digits, seen, jrbm.impute(params, seen, top)], columns=14, ax=ax)
    figure.savefig("docs/filled-digits.png", dpi=110)
