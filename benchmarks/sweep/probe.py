"""Runs the table's lines on one framework, inside a `Worker`."""

import ast
from importlib import import_module
from timeit import Timer
from typing import Any

import numpy as np

from benchmarks.sweep.inputs import draw, for_torch

SAMPLE_SECONDS = 2e-4
ROUND_SECONDS = 6e-3
WARM_CALLS = 5000  # Plait compiles a small op that is called some thousands of times; what is timed is the steady state


class OpProbe:
    def load(self, framework: str) -> None:
        self.is_torch = framework == "torch"
        self.module = module = import_module(framework)
        self.modules = {"torch": module, "F": module.nn.functional} if self.is_torch else {"pt": module}
        self.inputs: dict[tuple[str, str], Any] = {}
        self.timers: dict[tuple[str, str], tuple[Timer, int]] = {}
        if self.is_torch:
            module.set_grad_enabled(False)

    def _input(self, name: str, size: str) -> Any:
        if name == "target" or (name, size) not in self.inputs:  # each line that assigns gets its own
            value = draw(name, size)
            if isinstance(value, np.ndarray) and name != "host":
                value = self.module.tensor(for_torch(name, value)) if self.is_torch else self.module.asarray(value)
            self.inputs[name, size] = value
        return self.inputs[name, size]

    def first_call(self, line: str, size: str) -> tuple[list[np.ndarray], bool]:
        """The results, and whether they are views, which hold no new elements."""
        [statement] = ast.parse(line).body
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        scope = {name: value for name in names if (value := self._input(name, size)) is not None} | self.modules
        is_expression = isinstance(statement, ast.Expr)
        exec(f"result = {line}" if is_expression else line, scope)
        result = scope.pop("result") if is_expression else scope.get("target")
        tensors = () if result is None else result if isinstance(result, tuple | list) else (result,)
        arrays = list(map(self._numpy, tensors))
        given = [self._numpy(scope[name]) for name in names if hasattr(scope.get(name), "shape")]
        is_view = is_expression and all(
            0 in array.strides or any(np.may_share_memory(array, each) for each in given) for array in arrays
        )
        arrays = [array.copy() for array in arrays]  # later calls may write to them
        timer = Timer(line, "global target", globals=scope)
        if size == "small":
            timer.timeit(WARM_CALLS)
        self.timers[line, size] = timer, 1
        return arrays, is_view and bool(arrays)

    def _numpy(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, np.ndarray):
            return tensor
        return tensor.numpy(force=True) if self.is_torch else tensor.numpy()

    def time_round(self, line: str, size: str) -> float:
        """The least seconds for a call, among short samples. Noise only ever adds time."""
        timer, calls = self.timers[line, size]
        samples, spent = [], 0.0
        while len(samples) < 2 or spent < ROUND_SECONDS:
            spent += (seconds := timer.timeit(calls))
            samples.append(seconds / calls)
            calls = max(1, int(SAMPLE_SECONDS / min(samples)))
        self.timers[line, size] = timer, calls
        return min(samples)
