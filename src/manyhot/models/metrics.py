"""Metrics over any number of rows, in fixed memory."""

import numpy as np

from manyhot.arrays import Array

# Predictions stay within 1.1e-7 of 0 and 1, which float32 still tells apart from them.
MAX_LOGIT = 16.0
_BINS = 1 << 19


def probabilities(logits: Array) -> Array:
    chances: Array = 1 / (1 + np.exp(-np.clip(logits, -MAX_LOGIT, MAX_LOGIT)))
    return chances


def row_losses(loss: str, outputs: Array, labels: Array) -> Array:
    if loss == "squared":
        squares: Array = np.square(outputs - labels, dtype=np.float64)
        return squares
    losses: Array = np.log1p(np.exp(np.clip(outputs, -MAX_LOGIT, MAX_LOGIT) * (1 - 2 * labels)))
    return losses


class Metrics:
    """Weighted by row. AUC counts logits less than 6e-5 apart as ties."""

    def __init__(self) -> None:
        self.rows = 0
        self._weight = 0.0
        self._loss = 0.0
        self._histogram = np.zeros(2 * _BINS)

    def add(self, logits: Array, labels: Array, weights: Array) -> None:
        logits = np.clip(logits, -MAX_LOGIT, MAX_LOGIT)
        self.rows += len(labels)
        self._weight += float(weights.sum())
        self._loss += float((weights * row_losses("logistic", logits, labels)).sum())
        bins = ((logits + MAX_LOGIT) * ((_BINS - 1) / (2 * MAX_LOGIT))).astype(np.int64)
        np.add.at(self._histogram, 2 * bins + labels.astype(np.int64), weights)

    def summary(self) -> dict[str, float | None]:
        return {"log_loss": self.loss, "auc": self.auc}

    def judgement(self) -> dict[str, float | None]:
        """The summary, the loss over that of the base rate, and predicted over seen positives."""
        chances, negatives, positives = self.distribution()
        counts = np.array([negatives.sum(), positives.sum()])
        entropy = -(counts * np.log(counts / counts.sum())).sum() if counts.all() else 0
        predicted = (chances * (negatives + positives)).sum()
        return self.summary() | {
            "normalized_entropy": float(self._loss / entropy) if entropy else None,
            "calibration": float(predicted / counts[1]) if counts[1] else None,
        }

    def distribution(self) -> tuple[Array, Array, Array]:
        """The probabilities that occur, rising, and the weight of each label at them."""
        weights = self._histogram.reshape(-1, 2)
        bins = np.flatnonzero(weights.any(1))
        logits = (bins + 0.5) * (2 * MAX_LOGIT / (_BINS - 1)) - MAX_LOGIT
        return probabilities(logits), weights[bins, 0], weights[bins, 1]

    @property
    def loss(self) -> float | None:
        return self._loss / self._weight if self._weight else None

    @property
    def auc(self) -> float | None:
        """None unless both labels occur."""
        negatives, positives = self._histogram[0::2], self._histogram[1::2]
        if not negatives.any() or not positives.any():
            return None
        below = (np.cumsum(negatives) - negatives / 2) / negatives.sum()
        return float((positives * below).sum() / positives.sum())


class SquaredMetrics:
    """For regression. Weighted by row."""

    def __init__(self) -> None:
        self.rows = 0
        self._weight = self._squared = self._absolute = 0.0

    def add(self, predictions: Array, labels: Array, weights: Array) -> None:
        errors = np.abs(predictions - labels, dtype=np.float64)
        self.rows += len(labels)
        self._weight += float(weights.sum())
        self._squared += float((weights * errors**2).sum())
        self._absolute += float((weights * errors).sum())

    def summary(self) -> dict[str, float | None]:
        if self.loss is None:
            return {"rmse": None, "mae": None}
        return {"rmse": self.loss**0.5, "mae": self._absolute / self._weight}

    judgement = summary

    @property
    def loss(self) -> float | None:
        """The mean squared error."""
        return self._squared / self._weight if self._weight else None


def metrics_for(loss: str) -> Metrics | SquaredMetrics:
    return SquaredMetrics() if loss == "squared" else Metrics()
