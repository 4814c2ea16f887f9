"""What a model's best choices would have earned, from a log of the choices of another.

The estimate is doubly robust (Dudík, Langford and Li, 2011): the predicted worth of each choice,
plus the error of that prediction, over its chance, wherever the log made the same choice.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.label_columns import amounts_and_ids, check_rows
from manyhot.data.kernels.values import MISSING_IDS
from manyhot.errors import InputError
from manyhot.evaluation.difference import TAIL, interval_around
from manyhot.evaluation.groups import run_starts
from manyhot.evaluation.worth import worths
from manyhot.models.losses.loss import Loss

# With fewer effective requests, or fewer of them with an unusual reward, no interval holds.
_LEAST_REQUESTS = 30
_LEAST_UNUSUAL = 5
# The log must stand for all but this share of the requests, give or take some standard errors.
_MOST_UNTRIED, _UNTRIED_ERRORS = 0.1, 3
# True chances are refused once in so many logs, even if rounding has made them too small by 5%.
_ODDS_OF_REFUSAL, _ROUNDING = 1e6, 1.05
# The shares of its fortune that the bet in `_check_chances_fit` stakes on each request.
_STAKES = (0.5, 0.05, 0.005)


class _OfferedRows(NamedTuple):
    """Each candidate's request, and its worth by each model. The others are of the chosen rows."""

    requests: Array
    worths: Array
    places: Array
    chances: Array
    rewards: Array
    weights: Array
    variances: Array
    records: Array


@dataclass(frozen=True)
class _Policy:
    """By request: the predicted worth of a model's choice, and the weight of the logged one."""

    predicted: Array
    ratios: Array


class Offers:
    """The candidates of all requests, which may lie anywhere in the log."""

    def __init__(self, loss: Loss, group: str, chance: str, values: Array) -> None:
        self._loss, self._group, self._chance, self._values = loss, group, chance, values
        self._pieces: list[_OfferedRows] = []
        self._sources: list[str] = []
        self._rows = 0

    def chances(self, cells: Cells, batch: Batch) -> Array:
        """The chances of some rows, with NaN where one was not chosen. Any thread may call it."""
        name = self._chance
        chances, _ = amounts_and_ids(cells, name)
        is_empty = np.isin(cells.ids(name), MISSING_IDS.view(np.int64))
        is_labelled = batch.weights > 0
        for is_valid, problem in (
            (is_empty | ((chances > 0) & (chances <= 1)), "but a chance is above 0 and at most 1"),
            (is_empty | is_labelled, "but the row has no label; a chosen row needs one, such as 0"),
            (~(is_empty & is_labelled), "but the row has a label, as only a chosen one may"),
        ):
            check_rows(is_valid, cells, name, problem)
        return chances

    def add(
        self, cells: Cells, chances: Array, outputs: list[Array], labels: Array, weights: Array
    ) -> None:
        """`outputs` are those of the model, and of any other that it is compared with."""
        chosen = np.flatnonzero(~np.isnan(chances))
        predictions = [*map(self._loss.link, outputs)]
        self._pieces.append(
            _OfferedRows(
                cells.ids(self._group),
                np.column_stack([worths(each, self._values) for each in predictions]),
                chosen + self._rows,
                chances[chosen],
                self._rewards(labels[chosen]),
                weights[chosen],
                self._variances(predictions[0][chosen]),
                cells.records[chosen],
            )
        )
        self._sources.append(cells.source)
        self._rows += len(chances)

    def summary(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The figures of the model, and those of the other, with their difference."""
        rows = _OfferedRows(*map(np.concatenate, zip(*self._pieces, strict=True)))
        order = np.argsort(rows.requests, kind="stable")
        starts = run_starts(rows.requests[order])
        sizes = np.diff(starts, append=len(order))
        of_row = np.empty(len(order), np.int64)
        of_row[order] = np.repeat(np.arange(len(starts)), sizes)
        of_chosen = of_row[rows.places]
        self._check_one_choice_each(of_chosen, rows.records)
        if np.ptp(rows.weights) == 0:  # Weights may say that the requests are no fair sample.
            self._check_chances_fit(rows.chances * sizes[of_chosen])

        # Both are judged by the first model's predictions, so that equal choices differ by nothing.
        predicted = rows.worths[:, 0]
        policies = []
        for own in rows.worths.T:
            is_best = own == np.maximum.reduceat(own[order], starts)[of_row]
            shares = is_best / np.bincount(of_row, is_best)[of_row]
            by_request = np.bincount(of_row, shares * predicted)
            policies.append(_Policy(by_request[of_chosen], shares[rows.places] / rows.chances))
        log = _Outcomes(rows)
        ours = log.figures(policies[0]) | {
            "logged": float(np.average(rows.rewards, weights=rows.weights)),
            "requests": len(of_chosen),
            "skipped_requests": len(starts) - len(of_chosen),
        }
        if len(policies) == 1:
            return ours, None
        theirs = log.figures(policies[1])
        theirs["difference"], interval = log.estimate(*policies)
        is_worse = interval is not None and interval[1] < 0
        return ours, theirs | {"interval": interval, "clearly_worse": is_worse}

    def _rewards(self, labels: Array) -> Array:
        if self._loss.has_coupled_outputs:
            return self._values[labels.astype(np.int64)]
        return worths(np.nan_to_num(labels), self._values)

    def _variances(self, predictions: Array) -> Array:
        """What the model expects of the square of its error, up to a factor."""
        if not self._loss.has_classes:
            return np.ones(len(predictions))
        if self._loss.has_coupled_outputs:
            mean = worths(predictions, self._values)
            variances: Array = worths(predictions, self._values**2) - mean**2
            return variances
        return worths(predictions * (1 - predictions), self._values**2)

    def _check_one_choice_each(self, requests: Array, records: Array) -> None:
        is_repeated = np.ones(len(requests), bool)
        is_repeated[np.unique(requests, return_index=True)[1]] = False
        if is_repeated.any():
            place = int(is_repeated.argmax())
            ends = np.cumsum([len(piece.places) for piece in self._pieces])
            raise InputError(
                f"{self._sources[ends.searchsorted(place, 'right')]}, record {records[place]}: an "
                f"earlier row of the same {self._group!r} has a chance too, but only one is chosen"
            )

    def _check_chances_fit(self, over_even: Array) -> None:
        """Refuse chances too small to be true. An even chance over a true one averages at most 1.

        So a bet that it is larger cannot gain much, except by luck (Ville's inequality).
        """
        ratios = 1 / over_even / _ROUNDING
        gain = max(np.log1p(stake * (ratios - 1)).sum() for stake in _STAKES)
        if gain > math.log(_ODDS_OF_REFUSAL):
            raise InputError(
                f"the chances in {self._chance!r} are too small for so few candidates; the log "
                "needs every candidate of a request, and the chosen one's chance"
            )


class _Outcomes:
    """What the logged choices earned."""

    def __init__(self, rows: _OfferedRows) -> None:
        self._shares = rows.weights / rows.weights.sum()
        self._errors = rows.rewards - rows.worths[rows.places, 0]
        self._is_unusual = rows.rewards != np.median(rows.rewards)
        self._mean_square = float(self._shares @ self._errors**2)
        # The model says which requests are noisier, and the log how noisy they are on the whole.
        mean_variance = self._shares @ rows.variances
        self._variances = rows.variances * (self._mean_square / (mean_variance or 1))

    def figures(self, policy: _Policy) -> dict[str, Any]:
        reward, interval = self.estimate(policy)
        effective = _effective_count(self._shares * policy.ratios)
        return {
            "reward": reward,
            "interval": interval,
            "effective_requests": effective,
            "too_thin": self._why_too_thin(policy, effective),
        }

    def estimate(
        self, policy: _Policy, other: _Policy | None = None
    ) -> tuple[float, list[float] | None]:
        """The mean reward, less that of any `other`, and its interval."""
        predicted, ratios, expected_ratio = policy.predicted, policy.ratios, 1
        if other:
            predicted = predicted - other.predicted
            ratios = ratios - other.ratios
            expected_ratio = 0
        shares = self._shares
        terms = predicted + ratios * self._errors
        mean = float(shares @ terms)
        if len(terms) < 2:
            return mean, None
        variance = shares**2 @ (terms - mean) ** 2
        # The few heavy requests seldom have a rare reward, so their own errors would mostly make
        # the interval too short. It takes the mean of those and of what is expected of them.
        variance += (shares * ratios) ** 2 @ (self._variances - self._errors**2) / 2
        # Choices that the log never tried could be off by as much as any reward is.
        untried, error = _shortfall(ratios, expected_ratio, shares)
        variance += max(untried**2 - (_UNTRIED_ERRORS * error) ** 2, 0) * self._mean_square
        units = _effective_count(shares * np.abs(ratios)) or len(terms)
        return mean, interval_around(mean, math.sqrt(max(variance, 0)), units, TAIL)

    def _why_too_thin(self, policy: _Policy, effective: float) -> str | None:
        untried, error = _shortfall(policy.ratios, 1, self._shares)
        if effective < _LEAST_REQUESTS:
            return f"it holds the model's choices for only {effective:.0f} effective requests"
        if untried > _MOST_UNTRIED + _UNTRIED_ERRORS * error:
            return f"it did not try the model's choices for about {untried:.0%} of the requests"
        if effective * (self._shares @ self._is_unusual) < _LEAST_UNUSUAL:
            return "nearly all of its rewards are the same"
        return None


def _shortfall(ratios: Array, expected: float, shares: Array) -> tuple[float, float]:
    """How far the mean of the ratios is below what it would be in an endless log, and its error."""
    mean = float(shares @ ratios)
    return expected - mean, math.sqrt(shares**2 @ (ratios - mean) ** 2)


def _effective_count(weights: Array) -> float:
    """How many equal ones would tell as much."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
