"""The law L = E + A / N^alpha + B / D^beta, and its fit by the Huber loss of the logarithms."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

HUBER_DELTA = 1e-3
LEAST_EXPONENT, MOST_EXPONENT = 0.01, 3.0
# Of log E, log A, log B, alpha and beta.
STARTS = np.array(list(itertools.product((-0.5, 0.5), (3, 10), (3, 10), (0.2, 0.6), (0.2, 0.6))))
BOUNDS = np.array([[-10, -20, -20, LEAST_EXPONENT, LEAST_EXPONENT], [10, 40, 40, MOST_EXPONENT, MOST_EXPONENT]])
MOST_ITERATIONS = 300
CELLS_AT_ONCE = 20_000  # refits times runs: so many stay in the cache


class Law(NamedTuple):
    """Each field is a number, or an array with an entry for each of many laws."""

    E: np.ndarray
    A: np.ndarray
    B: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        return self.E + self.A / np.power(parameters, self.alpha) + self.B / np.power(tokens, self.beta)

    def optimal_parameters(self, flops: float) -> np.ndarray:
        """Where a token costs 6 FLOPs for each parameter."""
        balance = np.log(self.alpha * self.A / (self.beta * self.B))
        return np.exp((balance + self.beta * np.log(flops / 6)) / (self.alpha + self.beta))

    def cheapest(self, loss: float, least: float, most: float) -> tuple[np.ndarray, np.ndarray]:
        """The size from `least` to `most` that reaches `loss` soonest, and its tokens: infinite if none does."""
        with np.errstate(divide="ignore", over="ignore"):
            excess = np.maximum(loss - self.E, 0)
            share = self.beta / (self.alpha + self.beta)  # of the excess, that the best size is to blame for
            parameters = np.clip((self.A / (share * excess)) ** (1 / self.alpha), least, most)
            return parameters, (self.B / np.maximum(excess - self.A / parameters**self.alpha, 0)) ** (1 / self.beta)


class Fitter:
    """For runs of these sizes and lengths. It works on their centred logarithms, where the terms are of like size."""

    def __init__(self, parameters: np.ndarray, tokens: np.ndarray) -> None:
        logs = np.log([parameters, tokens])
        self.centres = logs.mean(axis=1)
        self.logs = logs - self.centres[:, None]

    def fit(self, losses: np.ndarray) -> Law:
        """The best of many starts, since the loss has several valleys."""
        from scipy.optimize import least_squares

        targets = np.log(losses)
        found, costs = self._descend(self._centred(STARTS), targets, np.ones_like(targets))
        best = least_squares(
            lambda theta: self._predict(theta[None])[0][0] - targets,
            found[costs.argmin()],
            jac=lambda theta: self._predict(theta[None])[1][0],
            bounds=BOUNDS,
            loss="huber",
            f_scale=HUBER_DELTA,
            ftol=1e-12,
            gtol=1e-12,
        )
        return self._law(best.x)

    def refit(self, law: Law, losses: np.ndarray, counts: np.ndarray) -> Law:
        """A law for each row of `losses`, in which `counts` says how often each run was drawn."""
        floor = max(law.E, losses.min() / 10)  # near 0 its logarithm has no slope, and would stay where it is
        start = self._centred(np.array([[*np.log([floor, law.A, law.B]), law.alpha, law.beta]]))
        pieces = np.array_split(np.arange(len(counts)), min(len(counts), 1 + counts.size // CELLS_AT_ONCE))
        found = [self._descend(start.repeat(len(rows), 0), np.log(losses[rows]), counts[rows])[0] for rows in pieces]
        return self._law(np.concatenate(found).T)

    def _descend(self, theta: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Damped Gauss-Newton on all rows of `theta` at once, where SciPy takes them one by one."""
        targets, counts = (np.broadcast_to(each, (len(theta), each.shape[-1])) for each in (targets, counts))
        theta, damping, live = theta.copy(), np.full(len(theta), 1e-3), np.arange(len(theta))
        costs = _huber(self._predict(theta)[0] - targets, counts)
        for _ in range(MOST_ITERATIONS):
            predicted, jacobian = self._predict(theta[live])
            residuals = predicted - targets[live]
            weights = counts[live] * HUBER_DELTA / np.maximum(np.abs(residuals), HUBER_DELTA)
            slope = np.einsum("fn,fnp->fp", weights * residuals, jacobian)
            free = ~((theta[live] <= BOUNDS[0]) & (slope > 0) | (theta[live] >= BOUNDS[1]) & (slope < 0))
            jacobian = jacobian * free[:, None]
            curvature = (jacobian.mT * weights[:, None]) @ jacobian + damping[live, None, None] * np.eye(5)
            tried = np.clip(theta[live] - np.linalg.solve(curvature, (slope * free)[..., None])[..., 0], *BOUNDS)
            gains = costs[live] - _huber(self._predict(tried)[0] - targets[live], counts[live])
            better = gains > 0
            theta[live[better]] = tried[better]
            costs[live[better]] -= gains[better]
            damping[live] = np.maximum(damping[live] * np.where(better, 0.2, 10), 1e-12)
            live = live[np.where(better, gains > 1e-8 * costs[live] + 1e-16, damping[live] < 1e6)]
            if not len(live):
                break
        return theta, costs

    def _predict(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of each run's loss under each row of `theta`, and its derivatives."""
        terms = np.repeat(theta[:, :3, None], self.logs.shape[1], axis=2)
        terms[:, 1:] -= theta[:, 3:, None] * self.logs
        total = (terms := np.exp(terms)).sum(axis=1, keepdims=True)
        shares = terms / total
        return np.log(total[:, 0]), np.concatenate([shares, -shares[:, 1:] * self.logs], axis=1).mT

    def _centred(self, theta: np.ndarray) -> np.ndarray:
        centred = theta.astype(float)
        centred[:, 1:3] -= theta[:, 3:] * self.centres
        return np.clip(centred, *BOUNDS)

    def _law(self, theta: np.ndarray) -> Law:
        log_e, log_a, log_b, alpha, beta = theta
        size, length = self.centres
        return Law(np.exp(log_e), np.exp(log_a + alpha * size), np.exp(log_b + beta * length), alpha, beta)


def _huber(residuals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    within = np.minimum(np.abs(residuals), HUBER_DELTA)
    return (counts * within * (np.abs(residuals) - within / 2)).sum(axis=-1)
