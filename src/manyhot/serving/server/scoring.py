"""Answer a request with one model."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.errors import InputError
from manyhot.models.diagnostics.unseen import UnseenShares
from manyhot.models.saved import SavedModel
from manyhot.models.scoring import ScoringModel
from manyhot.serving.explanation import LargestEffects
from manyhot.serving.predictor import Predictor
from manyhot.serving.requests import Row
from manyhot.serving.server.openapi import openapi
from manyhot.serving.server.protocol import (
    Allowance,
    Answer,
    Explanation,
    Question,
    Reason,
    Refusal,
    Reply,
    read_question,
)
from manyhot.serving.uncertainty import Uncertainty, why_no_uncertainty

PREDICT = "/predict"
_NONE = np.zeros(1)  # No count yet.


class ServedModel:
    """A loaded model that scores rows, with its kernels warm. Threads may share it."""

    def __init__(self, saved: SavedModel) -> None:
        self.model = model = ScoringModel.of(saved)
        self.digest = str(model.digest)
        self.kind = model.kind
        self._loss = model.loss
        self._predictor = Predictor(model)
        self._uncertainty = None
        if not why_no_uncertainty(model):
            self._uncertainty = Uncertainty.of_saved(saved, model)
        self._counting = threading.Lock()
        self.unseen = UnseenShares(model.schema)
        self._warm_up()
        self.unseen = UnseenShares(model.schema)  # Those were no client's rows.

    @property
    def posts(self) -> Mapping[str, Callable[[bytes, Allowance], Reply]]:
        """What answers the body of a POST, by its path. An `InputError` is the caller's fault."""
        # As an attribute, it would make a cycle that keeps a replaced model in memory.
        return {PREDICT: self._reply}

    def describe(self) -> dict[str, Any]:
        """The answer to `GET /model`."""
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
        """For each column, the seen, unseen and unreadable values of the requests so far."""
        return self.unseen.counts()

    def answer(self, question: Question, allowance: Allowance) -> bytes:
        if question.values and not (question.top_k or question.choose):
            raise InputError("values weighs the predictions for top_k or choose; add one of those")
        if question.uncertainty and self._uncertainty is None:
            raise InputError(why_no_uncertainty(self.model))
        score = _CountingScorer(self, allowance, len(question.rows))
        outputs = self._outputs(question, score, allowance)
        answer = Answer(predictions=[], model=self.digest)
        if question.choose:
            answer.index, answer.chance = self._predictor.chooser.choose(outputs, question.values)
        rows = question.rows
        if question.top_k is not None:
            best = self._predictor.chooser.best_first(outputs, question.top_k, question.values)
            outputs, answer.indices = outputs[best], best.tolist()
            rows = [rows[place] for place in answer.indices]
        answer.predictions = self._loss.link(outputs).tolist()
        if question.explain or question.uncertainty:
            self._add_details(answer, question, rows, allowance)
        self._count(score)
        return msgspec.json.encode(answer)

    def answer_together(self, questions: Sequence[Question], allowance: Allowance) -> list[bytes]:
        """`answer` for several that have only rows. It raises if any of them needs more care."""
        rows = [row for question in questions for row in question.rows]
        score = _CountingScorer(self, allowance, len(rows))
        # The slow way of reading could let one request's dates decide how another's are read.
        if (batch := self._predictor.requests.quick_batch(rows)) is None:
            raise InputError("some row needs the slow way of reading")
        predictions = self._loss.link(score(batch)).tolist()
        answers, start = [], 0
        for question in questions:
            end = start + len(question.rows)
            answer = Answer(predictions=predictions[start:end], model=self.digest)
            answers.append(msgspec.json.encode(answer))
            start = end
        self._count(score)
        return answers

    def _reply(self, body: bytes, allowance: Allowance) -> Reply:
        question = read_question(body)
        return self.answer(question, allowance), len(question.rows)

    def _outputs(self, question: Question, score: "_CountingScorer", allowance: Allowance) -> Array:
        predictor, rows, context = self._predictor, question.rows, question.context
        if not context:
            return predictor.joined(map(score, predictor.requests.batches(rows)))
        whole = predictor.whole_rows(context, rows)
        if whole is not None and (batch := predictor.requests.quick_batch(whole)) is not None:
            return score(batch)
        division = predictor.division(context, rows)
        allowance.check_copies({key: context[key] for key in division.copied_keys}, len(rows))
        return predictor.candidate_outputs(division, context, rows, score)

    def _add_details(
        self, answer: Answer, question: Question, rows: list[Row], allowance: Allowance
    ) -> None:
        """The explanations and deviations of these rows, each of which is read with the context."""
        predictor, context = self._predictor, question.context or {}
        allowance.check_copies(context, len(rows))
        scorings = 1
        if question.explain:
            columns = len(predictor.schema.columns)
            allowance.check_predictions(len(rows) * columns * self._loss.output_count)
            scorings = 1 if predictor.is_additive else 2 * columns
        explained, deviations, features = [], [], 0
        for batch in predictor.requests.batches([{**context, **row} for row in rows]):
            features += len(batch.ids) * scorings
            allowance.check_features(features)
            if question.explain:
                explained += self._explanations(batch, question.explain)
            if question.uncertainty and self._uncertainty:
                outputs = predictor.scorer.outputs(batch)
                deviations += self._uncertainty.deviations(batch, outputs).tolist()
        answer.explanations = explained if question.explain else None
        answer.logit_std = deviations if question.uncertainty else None

    def _explanations(self, batch: Batch, count: int) -> list[Any]:
        """One for each row, or a list with one for each of its labels."""
        loss, names = self._loss, self.model.schema.names

        def explanation(found: LargestEffects, row: int) -> Explanation:
            reasons = zip(found.columns[row].tolist(), found.effects[row].tolist(), strict=True)
            return Explanation(
                explained_class=None if found.classes is None else loss.names[found.classes[row]],
                base=found.bases.item(row),
                reasons=[Reason(names[column], effect) for column, effect in reasons],
                rest=found.rests.item(row),
            )

        by_label = self._predictor.explainer.largest(batch, count, loss)
        by_row = [[explanation(found, row) for found in by_label] for row in range(len(batch))]
        return by_row if loss.has_several_labels else [only for (only,) in by_row]

    def _count(self, score: "_CountingScorer") -> None:
        with self._counting:
            self.unseen.add(score.unseen)

    def _warm_up(self) -> None:
        """Take every way through the code, so that no request waits for a kernel."""
        schema = self.model.schema
        row: dict[str, int | None] = dict.fromkeys(schema.names)
        if schema.offset is not None:
            row[schema.offset] = 0
        self._predictor.outputs(self._predictor.requests.read([row]))
        values = dict.fromkeys(self._loss.names, 1.0)
        self.answer(Question([row], choose=True, values=values), Allowance())
        uncertainty = self._uncertainty is not None
        # One row of a very wide model may pass a limit, and then so does any request.
        with contextlib.suppress(Refusal):
            self.answer(Question([row], explain=1, uncertainty=uncertainty), Allowance())
        # A kernel's variant depends on the roles of the columns that it reads.
        for role in {column.role for column in schema.columns}:
            context = {x.name: row[x.name] for x in schema.columns if x.role == role}
            rest = {name: value for name, value in row.items() if name not in context}
            self.answer(Question([rest], context), Allowance())


class _CountingScorer:
    """Scores the batches of one request, and counts their features."""

    def __init__(self, served: ServedModel, allowance: Allowance, rows: int) -> None:
        allowance.check_predictions(rows * served.model.loss.output_count)
        self._served = served
        self._allowance = allowance
        self._features = 0
        self.unseen: Array = _NONE

    def __call__(self, batch: Batch) -> Array:
        self._features += len(batch.ids)
        self._allowance.check_features(self._features)
        outputs, rows = self._served.model.outputs_and_rows(batch)
        counts = self._served.unseen.count(batch, rows)
        self.unseen = counts if self.unseen is _NONE else self.unseen + counts
        return outputs
