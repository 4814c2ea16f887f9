"""Answer a request with one model."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.errors import InputError
from manyhot.evaluation.unseen import UnseenShares
from manyhot.models.saved import SavedModel
from manyhot.models.scoring import ScoringModel
from manyhot.serving.predictor import Predictor, best_first
from manyhot.serving.server.openapi import openapi
from manyhot.serving.server.protocol import (
    MAX_COPIED_BYTES,
    MAX_FEATURES,
    MAX_PREDICTIONS,
    Answer,
    Question,
    Refusal,
    read_question,
)
from manyhot.serving.server.service import Reply

PREDICT = "/predict"
_NONE = np.zeros(1)  # No count yet.


@dataclass(frozen=True)
class Allowance:
    """How much work a request may cause."""

    features: int = MAX_FEATURES
    predictions: int = MAX_PREDICTIONS
    copied_bytes: int = MAX_COPIED_BYTES


class ServedModel:
    """The `Service` of a model that scores rows."""

    def __init__(self, saved: SavedModel) -> None:
        self.model = model = ScoringModel.of(saved)
        self.digest = str(model.digest)
        self.kind = model.kind
        self._loss = model.loss
        self._predictor = Predictor(model)
        self._counting = threading.Lock()
        self.unseen = UnseenShares(model.schema)
        self._warm_up()
        self.unseen = UnseenShares(model.schema)  # Those were no client's rows.

    @property
    def posts(self) -> Mapping[str, Callable[[bytes], Reply]]:
        # As an attribute, it would make a cycle that keeps a replaced model in memory.
        return {PREDICT: self._reply}

    def describe(self) -> dict[str, Any]:
        state, schema = self.model.state, self.model.schema
        return {
            "version": self.digest,
            "model": self.kind,
            "date": state.provenance.date,
            "exported_from": state.provenance.exported_from,
            "export": state.export,
            "loss": schema.loss,
            **schema.describe_targets(),
            "outputs": self._loss.for_each_output(self._loss.heading),
            "rows": state.rows,
            "columns": schema.describe(),
        }

    def openapi(self) -> dict[str, Any]:
        return openapi(self.model)

    def id_counts(self) -> Mapping[str, list[float]]:
        return self.unseen.counts()

    def answer(self, question: Question, allowance: Allowance) -> bytes:
        predictor, rows, context = self._predictor, question.rows, question.context
        score = self._tally(len(rows), allowance)
        if not context:
            outputs = predictor.joined(map(score, predictor.requests.batches(rows)))
        else:
            division = predictor.division(context, rows)
            copied = msgspec.json.encode({key: context[key] for key in division.copied_keys})
            if len(copied) * len(rows) > allowance.copied_bytes:
                raise Refusal(
                    413,
                    "the context's values that are crossed with the rows', or that rows replace, "
                    f"pass the limit of {allowance.copied_bytes:,} bytes over all rows",
                )
            outputs = predictor.candidate_outputs(division, context, rows, score)
        indices = None
        if question.top_k is not None:
            best = best_first(outputs, question.top_k)
            outputs, indices = outputs[best], best.tolist()
        predictions = self._loss.link(outputs).tolist()
        answer = Answer(predictions=predictions, indices=indices, model=self.digest)
        self._count(score)
        return msgspec.json.encode(answer)

    def answer_together(self, questions: Sequence[Question], allowance: Allowance) -> list[bytes]:
        """`answer` for several that have only rows. It raises if any of them needs more care."""
        rows = [row for question in questions for row in question.rows]
        score = self._tally(len(rows), allowance)
        # The slow way of reading could let one request's dates decide how another's are read.
        if (batch := self._predictor.requests.quick_batch(rows)) is None:
            raise InputError("some row needs the slow way of reading")
        predictions = self._loss.link(score(batch)).tolist()
        version = self.digest
        answers, start = [], 0
        for question in questions:
            end = start + len(question.rows)
            answers.append(
                msgspec.json.encode(Answer(predictions=predictions[start:end], model=version))
            )
            start = end
        self._count(score)
        return answers

    def _reply(self, body: bytes) -> Reply:
        question = read_question(body)
        return self.answer(question, Allowance()), len(question.rows)

    def _count(self, score: "_Tally") -> None:
        with self._counting:
            self.unseen.add(score.unseen)

    def _tally(self, rows: int, allowance: Allowance) -> "_Tally":
        if rows * self._loss.output_count > allowance.predictions:
            limit = f"{allowance.predictions:,} predictions"
            raise Refusal(413, f"the request asks for more than the limit of {limit}")
        return _Tally(self, allowance.features)

    def _warm_up(self) -> None:
        """Take every way through the code, so that no request waits for a kernel."""
        schema = self.model.schema
        row: dict[str, int | None] = dict.fromkeys(schema.names)
        if schema.offset is not None:
            row[schema.offset] = 0
        self._predictor.outputs(self._predictor.requests.read([row]))
        self.answer(Question([row]), Allowance())
        # A kernel's variant depends on the roles of the columns that it reads.
        for role in {column.role for column in schema.columns}:
            context = {x.name: row[x.name] for x in schema.columns if x.role == role}
            rest = {name: value for name, value in row.items() if name not in context}
            self.answer(Question([rest], context), Allowance())


class _Tally:
    """Scores the batches of one request, and counts their features."""

    def __init__(self, served: ServedModel, allowed: int) -> None:
        self._served = served
        self._allowed = allowed
        self._features = 0
        self.unseen: Array = _NONE

    def __call__(self, batch: Batch) -> Array:
        self._features += len(batch.ids)
        if self._features > self._allowed:
            raise Refusal(413, f"the request has more than the limit of {self._allowed:,} features")
        outputs, rows = self._served.model.outputs_and_rows(batch)
        counts = self._served.unseen.count(batch, rows)
        self.unseen = counts if self.unseen is _NONE else self.unseen + counts
        return outputs
