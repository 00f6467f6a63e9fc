"""Recover the four rates of a predator and prey model from noisy counts, in float64, with scipy.optimize."""

import numpy as np
from scipy.optimize import minimize

import plait as pt

TRUE_RATES, GUESS = np.array([1.1, 0.4, 0.1, 0.4]), np.array([1.0, 0.5, 0.15, 0.5])
START, STEPS, DT = np.array([6.0, 2.0]), 300, 0.05


def simulate(rates):
    """The numbers of prey and predators after each step of the classical Runge-Kutta method."""
    birth, predation, growth, death = rates

    def slope(counts):
        prey, predators = counts
        return counts * pt.stack([birth - predation * predators, growth * prey - death])

    def advance(counts, _):
        k1 = slope(counts)
        k2 = slope(counts + DT / 2 * k1)
        k3 = slope(counts + DT / 2 * k2)
        k4 = slope(counts + DT * k3)
        counts = counts + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return counts, counts

    return pt.scan(advance, pt.asarray(START), length=STEPS)[1]


def main():
    pt.random.seed(0)
    observed = pt.log(pt.function(simulate)(TRUE_RATES)) + pt.random.normal((STEPS, 2), std=0.05, dtype=pt.float64)

    @pt.function
    @pt.value_and_grad
    def misfit(log_rates):  # logarithms keep the rates positive
        return pt.nn.mse_loss(pt.log(simulate(pt.exp(log_rates))), observed)

    fit = minimize(lambda x: pt.tree.map(np.array, misfit(x)), np.log(GUESS), jac=True, method="BFGS")
    print(f"{fit.message} ({fit.nfev} evaluations)")
    print("true  ", *[f"{rate:.3f}" for rate in TRUE_RATES])
    print("fitted", *[f"{rate:.3f}" for rate in np.exp(fit.x)])


if __name__ == "__main__":
    main()
