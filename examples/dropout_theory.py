"""How far data-dependent probabilities lower the two terms of the dropout paper's risk bound.

The data is scikit-learn's digits (odd against even), or a two-class LIBSVM file.
"""

import argparse

import numpy as np
import torch
from scipy import sparse
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from lightning_sdr import DataDependentDropout, dropout_regularizer, dropout_second_moment


def as_tensor(features):
    if not sparse.issparse(features):
        return torch.tensor(features)
    coo = features.tocoo()
    indices = np.stack([coo.row, coo.col])
    return torch.sparse_coo_tensor(indices, coo.data, coo.shape, check_invariants=True)


def report(title, features, labels):
    x = as_tensor(features)
    model = LogisticRegression(fit_intercept=False, max_iter=1000).fit(features, labels)
    weight = torch.tensor(model.coef_)
    best = DataDependentDropout.from_data(x).probabilities
    print(f"{title}: largest probability over smallest {best.max() / best.min():.2f}")
    for name, term in {
        "second moment (eq. 7)": lambda chances: dropout_second_moment(x, chances),
        "regulariser (eq. 4)": lambda chances: dropout_regularizer(x, weight, chances),
    }.items():
        uniform, dependent = term(None), term(best)
        print(
            f"  {name}: uniform {uniform:.4g}, data-dependent {dependent:.4g}, "
            f"ratio {dependent / uniform:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a LIBSVM file: plain, .gz or .bz2")
    if file := parser.parse_args().file:
        features, labels = load_svmlight_file(file)
    else:
        pixels, digits = load_digits(return_X_y=True)
        features, labels = pixels / 16, digits % 2
    # A feature that is always 0 wastes uniform dropout's draws, which would flatter the other.
    features = features[:, np.flatnonzero(abs(features).sum(0))]

    report("As given", features, labels)
    if not sparse.issparse(features):  # Centring would make sparse data dense.
        report("Z-normalised", StandardScaler().fit_transform(features), labels)


if __name__ == "__main__":
    main()
