"""A table does what a plain dict does, through any sequence of operations."""

import copy
import tempfile
from collections import Counter
from dataclasses import dataclass

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch.testing import assert_close

import manyhot as mh

EDGES = [0, -1, -2, -(2**63), 2**63 - 1]
some_ids = st.lists(st.integers(0, 30) | st.sampled_from(EDGES), max_size=12)
many_ids = st.builds(
    lambda start, count, step: list(range(start, start + count * step, step)),
    st.integers(0, 50),
    st.integers(1, 300),
    st.sampled_from([1, 8, 2**32]),
)
ids = some_ids | many_ids
fields = st.integers(0, 1)


@dataclass
class Known:
    count: int = 0
    step: int = 0
    weight: float | None = None
    momentum: float = 0.0
    given: bool = False

    def warmth(self, step):
        return max(self.count + 100 * self.given, 1) / (step - self.step + 8) ** 2


class TableMachine(RuleBasedStateMachine):
    @initialize(threshold=st.integers(0, 3), max_rows=st.sampled_from([None, 1, 20, 200]))
    def start(self, threshold, max_rows):
        self.threshold, self.max_rows = threshold, max_rows
        self.known, self.step, self.pending = {}, 0, Counter()
        self.layer, self.optimizer = self.build()

    def build(self):
        entry = mh.CountFilterEntry(self.threshold)
        layer = mh.nn.DynamicEmbedding(4, fields=2, entry=entry, max_rows=self.max_rows, init_std=0)
        return layer, mh.optim.SGD(layer.parameters(), lr=1, momentum=0.5)

    def forget(self, keys):
        keys = [key for key in dict.fromkeys(keys) if key in self.known]
        for key in keys:
            del self.pending[key]
        return sum(self.known.pop(key).weight is not None for key in keys)

    @rule(ids=ids)
    def look_up(self, ids):
        keys = [(field, id_) for id_ in ids for field in (0, 1)]
        for key, count in Counter(keys).items():
            known = self.known.setdefault(key, Known())
            known.count, known.step = known.count + count, self.step
            if known.weight is None and known.count >= self.threshold:
                known.weight = 0.0
            if known.weight is not None:
                self.pending[key] += count
        rows = self.layer(torch.tensor(ids, dtype=torch.int64)[:, None].expand(-1, 2))
        expected = torch.tensor([self.known[key].weight or 0.0 for key in keys])
        assert_close(rows[..., 3].flatten(), expected)
        rows.sum().backward()

    @rule()
    def take_step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        for key, grad in self.pending.items():
            self.known[key].momentum = self.known[key].momentum / 2 + grad
            self.known[key].weight -= self.known[key].momentum
        self.pending.clear()
        for admitted in (True, False):
            keys = [key for key, x in self.known.items() if (x.weight is not None) == admitted]
            if self.max_rows and len(keys) > self.max_rows:
                keys.sort(key=lambda key: (self.known[key].warmth(self.step), key))
                self.forget(keys[: -max(self.max_rows * 9 // 10, 1)])
        self.step += 1

    @rule(ids=ids, field=fields)
    def set_rows(self, ids, field):
        self.layer.table.set(ids, torch.arange(len(ids))[:, None].expand(-1, 4), field)
        for value, id_ in enumerate(ids):
            known = self.known.setdefault((field, id_), Known())
            known.weight, known.step, known.given = float(value), self.step, True

    @rule(ids=ids, field=fields)
    def remove(self, ids, field):
        self.take_step()
        assert self.layer.table.remove(ids, field) == self.forget((field, id_) for id_ in ids)
        assert not self.layer.table.contains(ids, field).any()

    @rule(idle_steps=st.integers(0, 4), min_count=st.none() | st.integers(0, 3))
    def evict(self, idle_steps, min_count):
        self.take_step()
        cold = [
            key
            for key, known in self.known.items()
            if self.step - known.step > idle_steps
            or (known.count < (min_count or 0) and not known.given)
        ]
        assert self.layer.table.evict(idle_steps, min_count) == self.forget(cold)

    @rule(route=st.sampled_from(["checkpoint", "state_dict", "deepcopy"]))
    def save_and_load(self, route):
        old, new = (self.layer, self.optimizer), self.build()
        if route == "checkpoint":
            with tempfile.TemporaryDirectory() as folder:
                mh.save(folder, *old)
                mh.load(folder, *new)
        elif route == "state_dict":
            for target, source in zip(new, old, strict=True):
                target.load_state_dict(source.state_dict())
        else:
            new = copy.deepcopy(old)
        self.layer, self.optimizer = new
        self.pending.clear()

    @invariant()
    def holds_what_the_dict_holds(self):
        table = self.layer.table
        state = table.state_dict()
        for prefix in ("", "waiting_"):
            names = "fields", "ids", "counts", "steps"
            found = list(zip(*(state[prefix + name].tolist() for name in names), strict=True))
            assert found == sorted(
                (*key, known.count, known.step)
                for key, known in self.known.items()
                if (known.weight is None) == bool(prefix)
            )
        assert (len(table), table.waiting) == (len(state["ids"]), len(state["waiting_ids"]))
        for field in (0, 1):
            present = table.ids(field).tolist()
            weights = torch.tensor([self.known[field, id_].weight for id_ in present])
            assert_close(table.get(present, field), weights[:, None].expand(-1, 4))


TestTableMachine = TableMachine.TestCase
TestTableMachine.settings = settings(max_examples=60, stateful_step_count=30)
