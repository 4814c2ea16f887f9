"""The base of manyhot's optimizers: one rule, applied to tables and to dense parameters."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from manyhot.kernels.devices import is_capturing
from manyhot.nn.parameter import TableParameter
from manyhot.nn.steps import GroupRule
from manyhot.nn.store import TABLES_LEFT_OUT
from manyhot.nn.supervision import note_step
from manyhot.nn.table import for_pickle
from manyhot.nn.view import saved_array
from manyhot.optim.dense import copy_state, fit_state, update_dense
from manyhot.optim.torch_state import dense_state, table_state
from manyhot.table.cpu.update import update_for
from manyhot.table.state import State
from manyhot.torch_internals import LightOptimizer, outside_graphs, with_step_hooks

Group = dict[str, Any]

_NUMBER_TYPES = (float, int, Tensor, Real)
# What a group may hold besides the optimizer's own settings.
_ANY_GROUPS_KEYS = frozenset(
    {"params", "param_names", "maximize"}
    # Schedulers keep these there.
    | {"initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale", "base_momentum", "max_momentum"}
    # These choose among torch's implementations, and change no result.
    | {"foreach", "fused", "capturable"}
)


class Optimizer(LightOptimizer):
    """An optimizer whose subclass gives a `rule` and its `states`, which become one kernel.

    The rule is NumPy code that updates `weight` and its states in place, given `grad`. Its other
    arguments are the group's settings of the same names. Only the rows that have a gradient are
    updated. A state of a table lies beside its row in memory.

    >>> class SignSGD(mh.optim.Optimizer):
    ...     def __init__(self, params, lr=0.01):
    ...         super().__init__(params, {"lr": lr})
    ...
    ...     @staticmethod
    ...     def rule(weight, grad, lr):
    ...         weight -= lr * np.sign(grad)
    >>> layer = mh.nn.DynamicEmbedding(2, init_std=0)
    >>> optimizer = SignSGD(layer.parameters(), lr=0.5)
    >>> (3 * layer(torch.tensor([7]))).sum().backward()
    >>> optimizer.step()
    >>> layer.table.get(7)
    tensor([-0.5000, -0.5000])
    """

    rule: ClassVar[Callable[..., None]]
    # The settings that older saved groups lack, with the values that they had then.
    newer_settings: ClassVar[Group] = {}

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """The keywords are torch's. The last two change nothing: a rule is one kernel anyway."""
        super().__init__(params, defaults | {"capturable": True} if capturable else defaults)
        note_step(self)

    def states(self, group: Group) -> dict[str, State]:
        """What the rule remembers between steps, by the names of its arguments."""
        return {}

    def settings(self, group: Group) -> Mapping[str, Any]:
        """The rule's numbers, by name. An argument that gets none, or None, is passed as None."""
        return group

    def check(self, group: Group) -> None:
        """Raise ValueError if a new group's settings are unfit."""

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_known(param_group)
            self.check(self.defaults | param_group)
        super().add_param_group(param_group)
        self._hold_tables()

    @outside_graphs
    @with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for parameter, _ in self.tables():
            parameter.check_gradient()
        self._check_capturable()
        with torch.set_grad_enabled(False):
            for group in self.param_groups:
                self._step_group(group)
        return loss

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, which would first add up each table's gradient to see if there is one."""
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def tables(self) -> Iterator[tuple[TableParameter, Group]]:
        """The tables that this optimizer holds, each with its group."""
        for group in self.param_groups:
            yield from ((p, group) for p in group["params"] if type(p) is TableParameter)

    def state_dict(self) -> dict[str, Any]:
        """As in torch. A table's entry is a copy of its state, by ID."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if self.state.get(parameter):
                    fit_state(parameter, self.state[parameter], self.states(group))
        exported = {} if TABLES_LEFT_OUT.get() else self._export_tables()
        self.state.update(exported)
        try:
            state: dict[str, Any] = super().state_dict()
            return state
        finally:
            for parameter in exported:
                del self.state[parameter]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but state that does not fit raises ValueError and changes nothing.

        It also takes the state of torch's optimizer of the same name.
        """
        saved_groups = [self.newer_settings | group for group in state_dict["param_groups"]]
        sizes = [len(group["params"]) for group in self.param_groups]
        if [len(group["params"]) for group in saved_groups] != sizes:
            raise ValueError("the saved optimizer has other groups of parameters")
        table_states = []
        dense_states = {}
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            if group.get("capturable"):
                saved["capturable"] = True
            if lacking := self.defaults.keys() - saved.keys() - {"differentiable", "capturable"}:
                raise ValueError(f"the saved optimizer is of another kind: it lacks {lacking}")
            states = self.states(saved)
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                held = state_dict["state"].get(key, {})
                if type(parameter) is TableParameter:
                    store = parameter.table.store
                    with store.lock:
                        arrays = table_state(parameter.table, held, states)
                        store.check_state(states, arrays)
                    table_states.append((store, states, arrays))
                elif held := dense_state(parameter, held, states):
                    dense_states[parameter] = copy_state(parameter, held, states)
        # torch would cast each state to its parameter's type, half precision included.
        super().load_state_dict({**state_dict, "state": {}, "param_groups": saved_groups})
        self.state.update(dense_states)
        if not TABLES_LEFT_OUT.get():
            for store, states, arrays in table_states:
                with store.lock:
                    store.load_state(self, states, arrays)

    def __getstate__(self) -> dict[str, Any]:
        exported = [(parameter, for_pickle(x)) for parameter, x in self._export_tables().items()]
        return {**super().__getstate__(), "table_states": exported}

    def __setstate__(self, state: dict[str, Any]) -> None:
        exported = dict(state.pop("table_states", []))
        super().__setstate__(state)
        self._hold_tables()
        for parameter, group in self.tables():
            if parameter in exported:
                arrays = {name: saved_array(name, x) for name, x in exported[parameter].items()}
                parameter.table.store.load_state(self, self.states(group), arrays)

    def _check_known(self, group: Group) -> None:
        """Raise at a setting that nothing would read. Text is taken for a label."""
        known = {*self.defaults, *_ANY_GROUPS_KEYS}
        for name, value in group.items():
            if name not in known and not isinstance(value, str):
                raise ValueError(
                    f"{type(self).__name__} has no setting {name!r}; "
                    f"it has {', '.join(self.defaults)}"
                )

    def _check_capturable(self) -> None:
        for group in self.param_groups:
            first = next(iter(group["params"]), None)
            if first is not None and not group.get("capturable") and _is_captured(first):
                raise RuntimeError(
                    f"to capture a step of {type(self).__name__} in a CUDA graph, make it with "
                    "capturable=True. The graph keeps its settings, unless they are tensors"
                )

    def _hold_tables(self) -> None:
        for parameter, _ in self.tables():
            parameter.optimizers.add(self)

    def _export_tables(self) -> dict[Tensor, dict[str, Tensor]]:
        exported: dict[Tensor, dict[str, Tensor]] = {}
        for parameter, group in self.tables():
            store = parameter.table.store
            with store.lock:
                arrays = store.export_state(self, self.states(group))
            if arrays:
                exported[parameter] = {name: torch.from_numpy(x) for name, x in arrays.items()}
        return exported

    def _step_group(self, group: Group) -> None:
        states = self.states(group)
        is_capturable = bool(group.get("capturable"))
        settings = {
            name: value if is_capturable and _is_on_device(value) else float(value)
            for name, value in self.settings(group).items()
            if value is not None and isinstance(value, _NUMBER_TYPES)
        }
        per_row = frozenset(name for name, state in states.items() if state.per_row)
        maximize = bool(group.get("maximize"))
        update = update_for(type(self).rule, tuple(states), per_row, tuple(settings), maximize)
        rule = GroupRule(update, states, settings)
        for parameter in group["params"]:
            if type(parameter) is TableParameter:
                parameter.take_step(self, rule)
            elif (grad := parameter.grad) is not None:
                update_dense(parameter, grad, self.state[parameter], rule)


def _is_on_device(setting: object) -> bool:
    return isinstance(setting, Tensor) and not setting.is_cpu


def _is_captured(parameter: Tensor) -> bool:
    is_table = type(parameter) is TableParameter
    return is_capturing(parameter.table.device if is_table else parameter.device)  # type: ignore[attr-defined]
