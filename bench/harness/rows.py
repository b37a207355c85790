"""A row of the benchmark: who competes, on which cables, and for what."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .trial import Trial

#: Takes one measurement. The keys name the metrics, with their units: {"Gb/s": 7.9}.
Measure = Callable[[Trial], Mapping[str, float]]


@dataclass(frozen=True)
class Target:
    """`contender`'s median of `metric` should be within `bound`, or `bound` times a rival's.

    Of several rivals, the best counts.
    """

    contender: str
    metric: str
    relation: Literal["<=", ">="]
    bound: float
    rivals: Sequence[str] = ()


@dataclass(frozen=True)
class Plot:
    """A line for each contender, through the points of its last `Trial.series`."""

    file: str
    x_label: str
    y_label: str
    x_is_size: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    contenders: Mapping[str, Measure]
    targets: Sequence[Target] = ()
    cables: Sequence[str] = ()
    rounds: int = 5
    seconds: float = 3
    plot: Plot | None = None
    #: Too long for a plain `bench/run`: runs only when named.
    on_request: bool = False
    #: Downloads what the row needs. Measurements run in a sandbox that has no network.
    download: Callable[[], None] | None = None
