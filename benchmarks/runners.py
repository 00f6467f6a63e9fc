"""The ways in which a workload can be run."""

from dataclasses import dataclass, field
from importlib.util import find_spec

NEEDS = {"plait": ["plait"], "torch": ["torch"], "jax": ["jax", "optax"], "tensorflow": ["tensorflow"]}


@dataclass(frozen=True)
class Runner:
    name: str
    framework: str  # a file in frameworks/
    mode: str
    devices: tuple[str, ...] = ("cpu", "gpu")
    large_only: bool = False
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_peer(self) -> bool:
        return self.framework != "plait"

    def missing_packages(self) -> list[str]:
        return [package for package in NEEDS[self.framework] if find_spec(package) is None]


RUNNERS = {
    runner.name: runner
    for runner in [
        Runner("plait", "plait", "compiled"),
        Runner("plait-1-thread", "plait", "compiled", ("cpu",), large_only=True, environment={"PLAIT_THREADS": "1"}),
        Runner("plait-eager", "plait", "eager"),
        Runner("torch-eager", "torch", "eager"),
        Runner("torch-compile", "torch", "compiled"),
        Runner("jax-jit", "jax", "compiled"),
        Runner("tf-eager", "tensorflow", "eager", ("cpu",)),
        Runner("tf-graph", "tensorflow", "graph", ("cpu",)),
        Runner("tf-xla", "tensorflow", "xla", ("cpu",)),
    ]
}
