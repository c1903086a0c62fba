"""A linear map from unit normals to the posterior's coordinates."""

import numpy as np

from jaxlimits.numerics.arrays import Array, matmul, namespace, pytree


@pytree
class Whitening:
    """position = mean + M·y, with M = [[A, 0], [C, diag]].

    The last coordinates are local to one bin each. They follow the shared ones through C but
    need no matrix among themselves, so the cost is linear in the number of bins.
    """

    mean: Array
    dense: Array  # A above C
    diagonal: Array

    @property
    def shared(self) -> int:
        return self.dense.shape[1]

    @property
    def widths(self) -> Array:
        """Each coordinate's standard deviation."""
        return np.hypot(np.linalg.norm(self.dense, axis=1), np.pad(self.diagonal, (self.shared, 0)))

    def push(self, y: Array) -> Array:
        """M·y."""
        moved = matmul(self.dense, y[: self.shared].astype(self.dense.dtype))
        if not len(self.diagonal):
            return moved
        local = moved[self.shared :] + self.diagonal[:, None] * y[self.shared :]
        return namespace(local).concatenate([moved[: self.shared], local])

    def pull(self, gradient: Array) -> Array:
        """Mᵀ·gradient."""
        shared = matmul(self.dense.T, gradient.astype(self.dense.dtype))
        if not len(self.diagonal):
            return shared
        local = self.diagonal[:, None] * gradient[self.shared :].astype(shared.dtype)
        return namespace(local).concatenate([shared, local])

    def single(self) -> "Whitening":
        """In float32. Leapfrog steps are shears, so rounding keeps them exactly reversible."""
        return Whitening(self.mean, self.dense.astype(np.float32), self.diagonal.astype(np.float32))

    def whiten(self, position: Array) -> Array:
        """The y that maps to a position."""
        offset = position - self.mean[:, None]
        shared = np.linalg.inv(self.dense[: self.shared]) @ offset[: self.shared]
        local = offset[self.shared :] - self.dense[self.shared :] @ shared
        return np.vstack([shared, local / self.diagonal[:, None]])

    def gradient_of(self, force: Array) -> Array:
        """The gradient that `pull` takes to this force."""
        local = force[self.shared :] / self.diagonal[:, None]
        shared = force[: self.shared] - self.dense[self.shared :].T @ local
        return np.vstack([np.linalg.solve(self.dense[: self.shared].T, shared), local])

    def log_volume(self) -> float:
        return np.linalg.slogdet(self.dense[: self.shared])[1] + np.log(self.diagonal).sum()

    def refitted(self, position: Array, score: Array) -> tuple["Whitening", float]:
        """The map that suits these draws and whitened scores, and the largest spread left after it.

        The geometric mean of cov(y) and cov(score)⁻¹ is exact for a normal posterior however
        few the draws, and otherwise lies between its width and its sharpest curvature.
        """
        y, score = (a - a.mean(axis=1, keepdims=True) for a in (self.whiten(position), score))
        shared, count = self.shared, y.shape[1]
        # Rare, huge scores near a wall would otherwise set the scale.
        size = np.linalg.norm(score, axis=0)
        score = score * np.minimum(1, 2 * np.median(size) / (size + 1e-300))
        shrink = min(0.5 * shared / count, 1.0) + 0.01
        spread, sharpness = (
            a[:shared] @ a[:shared].T / count + shrink * np.eye(shared) for a in (y, score)
        )
        values, vectors = np.linalg.eigh(sharpness)
        inverse_root = vectors / np.sqrt(values)
        values, rotation = np.linalg.eigh(
            (vectors * np.sqrt(values)).T @ spread @ (vectors * np.sqrt(values))
        )
        values = np.maximum(values, 1e-12)
        update = inverse_root @ rotation * values**0.25
        local = ((y[shared:].var(axis=1) + 0.01) / (score[shared:].var(axis=1) + 0.01)) ** 0.25
        refitted = Whitening(position.mean(axis=1), self.dense @ update, self.diagonal * local)
        return refitted, float(values.max() ** 0.25 / np.sqrt(1 + shrink))
