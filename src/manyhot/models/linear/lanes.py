"""Learn several pieces of a log at once, on threads or ranks, with one result on any threads.

A thread takes a piece all the way: it numbers the IDs, borrows their beliefs, and learns on that
copy. Pieces pass each shard of the table in the order of the log, and there first bring back the
changes of the earlier pieces that are due. Evidence and precision are sums over rows, so adding
changes up gives nearly what learning in turn would.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.models.linear.beliefs import BeliefTable
from manyhot.models.linear.common import Common
from manyhot.models.linear.keys import find_keys
from manyhot.models.linear.loans import Loan, admit_each
from manyhot.models.linear.pieces import Companion, Piece
from manyhot.models.linear.schedule import Schedule
from manyhot.ranks import Ranks
from manyhot.threads import map_on_workers


class _Turn:
    """A piece's way past the shards. It reaches each once the piece before it has left that."""

    def __init__(self, shards: int, before: "_Turn | None") -> None:
        self._gates: list[threading.Lock] = [threading.Lock() for _ in range(shards)]
        self._before = before._gates if before else []
        self._reached = self._left = 0
        for gate in self._gates:
            gate.acquire()

    def reach(self, number: int) -> None:
        self._leave_up_to(min(number, self._reached))
        while self._reached <= number:
            if self._before:
                self._before[self._reached].acquire()
            self._reached += 1

    def end(self) -> None:
        """Leave all shards. Call it after a fault too, so that no later piece waits for ever."""
        self._leave_up_to(len(self._gates))

    def _leave_up_to(self, number: int) -> None:
        while self._left < number:
            self._gates[self._left].release()
            self._left += 1


@dataclass
class _Lane:
    """A piece whose changes are outstanding. `changes` are those that it has made to `Common`."""

    piece: Piece
    loan: Loan
    changes: "Future[Array]" = field(default_factory=Future)


@dataclass
class Lanes:
    """One run over some pieces.

    Attributes:
        ranks: a channel that nothing else uses meanwhile, since other threads talk over it.
    """

    table: BeliefTable
    common: Common
    schedule: Schedule
    update: Callable[..., None]
    ranks: Ranks
    companion: Companion | None
    _outstanding: deque[_Lane] = field(default_factory=deque)
    _fault: BaseException | None = None

    def learn(self, pieces: Iterable[Piece], workers: int) -> Iterator[Piece]:
        """Yield each piece once its changes are in. With no `workers`, it learns them itself."""
        for merged in map_on_workers(self._take_through, self._with_turns(pieces), workers):
            yield from merged
        due = self._merge_common(len(self._outstanding))
        for number in range(len(self.table.shards)):
            self._return_to(number, due)
        yield from (lane.piece for lane in due)

    def _with_turns(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, _Turn]]:
        turn = None
        for piece in pieces:
            yield piece, (turn := _Turn(len(self.table.shards), turn))

    def _take_through(self, task: tuple[Piece, _Turn]) -> list[Piece]:
        """Learn a piece, and return the earlier ones that it has merged."""
        piece, turn = task
        lane = None
        try:
            keys = find_keys(*piece.own)
            lane = _Lane(piece, Loan(keys, self.table, self.ranks))
            common, due = self._borrow(lane, turn)
            turn.end()
            before = common.totals()
            beliefs, examples = lane.loan.copy(), piece.examples(keys)

            def learn() -> None:
                piece.learn(self.update, examples, beliefs, common)

            known_features = 0.0 if piece.is_alone else common.count_known(keys, beliefs)
            if self.companion:
                self.companion.watch(piece, examples, keys, beliefs, common, learn)
            else:
                learn()
            lane.loan.settle(beliefs, is_whole=piece.is_alone)
            piece.own.clear()
            lane.changes.set_result(np.append(common.totals() - before, known_features))
        except BaseException as error:
            self._fault = self._fault or error
            turn.end()
            if lane:
                lane.changes.set_exception(error)
            raise
        return [earlier.piece for earlier in due]

    def _borrow(self, lane: _Lane, turn: _Turn) -> tuple[Common, list[_Lane]]:
        piece, first_shard = lane.piece, self.table.shards[0]
        turn.reach(0)
        self._check()
        due = self._merge_common(self._count_due(piece))
        self._outstanding.append(lane)
        common = self.common if piece.is_alone else self.common.copy()
        if self.companion:
            self.companion.begin(piece)
        self._return_to(0, due)
        has_entry_rule = piece.is_new and first_shard.entry is not None
        if has_entry_rule:
            first_shard.step = piece.step
            self._mute_unadmitted(piece)

        def reach(number: int) -> None:
            if number:
                turn.reach(number)
                self._check()
                self._return_to(number, due)

        lane.loan.borrow(piece.step, reach, admit=piece.is_new and not has_entry_rule)
        return common, due

    def _check(self) -> None:
        """Once any piece has failed, no other may touch the table."""
        if self._fault:
            raise self._fault

    def _count_due(self, piece: Piece) -> int:
        outstanding = self._outstanding
        if not outstanding or outstanding[-1].piece.ends_round:
            return len(outstanding)
        rows = max(len(piece), len(outstanding[-1].piece))
        lanes = self.schedule.lanes(piece.known, rows, self.common.crowding)
        return max(len(outstanding) + 1 - lanes, 0)

    def _merge_common(self, count: int) -> list[_Lane]:
        """Wait for the earliest lanes, and take in all their changes but those to the table."""
        due = [self._outstanding.popleft() for _ in range(count)]
        for lane in due:
            piece, changes = lane.piece, lane.changes.result()
            if self.ranks.size > 1:
                sums = self.ranks.all_reduce(np.append(changes, piece.outputs))
                changes, outputs = np.split(sums, [len(changes)])
                piece.outputs = outputs.reshape(piece.outputs.shape)
            if not piece.is_alone:
                self.common.add(changes[:-1], changes[-1], len(piece.rows), piece.known)
                if piece.is_followed_by_step:
                    self.common.step()
            if self.companion:
                self.companion.merge(piece, self.ranks)
            lane.loan.send_back()
        return due

    def _return_to(self, number: int, due: list[_Lane]) -> None:
        for lane in due:
            lane.loan.return_to(number)
            if lane.piece.evicts:
                self.table.shards[number].enforce_max_rows(self.ranks)

    def _mute_unadmitted(self, piece: Piece) -> None:
        """A feature that comes before its ID is admitted gets the value 0."""
        fields, ids = [x.fields for x in piece.own], [x.ids for x in piece.own]
        is_admitted = admit_each(fields, ids, self.table, self.ranks)
        masks = np.split(is_admitted, np.cumsum([*map(len, ids)])[:-1])
        piece.own = [
            replace(x, values=x.values * mask) for x, mask in zip(piece.own, masks, strict=True)
        ]
