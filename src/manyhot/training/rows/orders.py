"""Watch the order of each of a log's labels, in the way that suits its kind."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.loss import Loss
from manyhot.training.rows.class_order import ClassOrder
from manyhot.training.rows.label_order import LabelOrder
from manyhot.training.rows.number_order import NumberOrder


class Orders:
    """`earlier` is the saved baseline of the model so far, if there is one.

    Attributes:
        has_rates: whether a label of two classes has turned out to lie between them.
    """

    def __init__(self, loss: Loss, earlier: Mapping[str, Any]) -> None:
        self.has_rates = False
        self._orders: list[LabelOrder | NumberOrder | ClassOrder]
        if loss.has_coupled_outputs:
            self._orders = [ClassOrder(loss.output_count)]
        elif loss.is_binary:
            self._orders = [LabelOrder(earlier.get("rows", 0), earlier.get("positives", 0))]
        else:
            kind = LabelOrder if loss.has_classes else NumberOrder
            self._orders = [kind() for _ in range(loss.output_count)]

    def add(self, labels: Array) -> None:
        for place, column in enumerate(np.atleast_2d(labels.T)):
            known = column[~np.isnan(column)] if labels.ndim > 1 else column
            order = self._orders[place]
            if not isinstance(order, LabelOrder):
                order.add(known)
            elif not order.add(known):
                self.has_rates = True
                self._orders[place] = rates = NumberOrder()
                rates.add(known)

    def findings(self) -> list[int]:
        """Counts that ranks can add up.

        They are the labels that end in a run, those that are sorted, and then for each label
        whether it has had a negative and a positive. One that is not of two classes has both.
        """
        orders = self._orders
        found = [sum(x.ends_in_run for x in orders), sum(x.is_sorted for x in orders)]
        for order in orders:
            found += order.counts if isinstance(order, LabelOrder) else [1, 1]
        return found
