"""What `"explain": N` adds to an answer. It has the numbers of `predict --explain`."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.serving.predictor import Predictor
from manyhot.serving.server.protocol import Explanation, Reason


def explanations(
    predictor: Predictor, batch: Batch, count: int
) -> list[Explanation | list[Explanation]]:
    """One for each row, or for each of its labels. Of several classes, the likeliest has it."""
    names, loss = predictor.schema.names, predictor.model.loss
    effects = predictor.explainer.effects(batch).reshape(len(batch), len(names), loss.output_count)
    bases = batch.with_bases(np.tile(predictor.explainer.base, (len(batch), 1)))

    def explanation(row: int, output: int) -> Explanation:
        own: Array = effects[row, :, output]
        order = np.argsort(-np.abs(own), kind="stable")
        return Explanation(
            explained_class=loss.names[output] if loss.has_coupled_outputs else None,
            base=bases.item(row, output),
            reasons=[Reason(names[column], own.item(column)) for column in order[:count]],
            rest=own[order[count:]].sum().item(),
        )

    rows = range(len(batch))
    if loss.has_several_labels:
        return [[explanation(row, k) for k in range(loss.output_count)] for row in rows]
    likeliest = (bases + effects.sum(1)).argmax(1).tolist()
    return [explanation(row, likeliest[row]) for row in rows]
