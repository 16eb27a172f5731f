"""The answer of `analyze`, with the fields of the command's JSON as attributes."""

import html
import json
import os
from dataclasses import dataclass, fields
from typing import Any

from refold import _core


@dataclass(frozen=True)
class Body:
    """One distinct body, and the modules that call it."""

    id: str
    nodes: int
    calls: int
    modules: list[str]


@dataclass(frozen=True)
class Side:
    """What one copy has where two differ."""

    node: str
    module: str
    source: str
    value: str


@dataclass(frozen=True)
class Mismatch:
    """One cause that keeps copies apart, and how many nodes it costs."""

    kind: str
    path: str
    left: Side
    right: Side
    cost: int
    summary: str
    advice: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Refusal:
    """One cause for which a repeat was refused or shrunk for safety."""

    reason: str
    op: str
    source: str
    copies: list[str]
    cost: int
    summary: str
    advice: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Part:
    """What the compiler made one function of. `origin` says if a cache had it."""

    name: str
    nodes: int
    calls: int
    seconds: float
    origin: str


def _in_frame(page: str) -> str:
    """A frame keeps the page's style out of the notebook."""
    style = "width:100%;height:36em;border:0"
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="{style}"></iframe>'


def _record(kind: Any, entry: dict[str, Any]) -> Any:
    return kind(
        **{f.name: Side(**entry[f.name]) if f.type is Side else entry[f.name] for f in fields(kind)}
    )


class Report:
    """What is shared, what is not, and why. It prints as the command's report does."""

    def __init__(self, native: _core.EngineReport) -> None:
        self._native = native
        data = self.to_dict()
        self.name: str = data["name"]
        self.nodes: int = data["nodes"]
        self.nodes_left: int = data["nodes_left"]
        self.bodies: list[Body] = [_record(Body, entry) for entry in data["bodies"]]
        self.mismatches: list[Mismatch] = [_record(Mismatch, entry) for entry in data["mismatches"]]
        self.refusals: list[Refusal] = [_record(Refusal, entry) for entry in data["refusals"]]
        self.designs: list[str] = [entry["summary"] for entry in data["designs"]]
        self.phases: dict[str, float] = data["phases"]
        self.parts: list[Part] = [_record(Part, entry) for entry in data["parts"]]
        self.fallbacks: list[str] = data["fallbacks"]
        self.recompiles: list[str] = data["recompiles"]

    def to_dict(self) -> dict[str, Any]:
        """All that `refold analyze --json` prints."""
        return json.loads(self._native.json())

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one self-contained page."""
        _core.write_file(os.fsencode(path), self._native.html())

    def __repr__(self) -> str:
        return self._native.text().rstrip()

    def _repr_html_(self) -> str:
        return _in_frame(self._native.html())


class Reports(list[Report]):
    """Those of one run, in the order in which their graphs were finished."""

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes them all as one self-contained page."""
        _core.write_file(os.fsencode(path), _core.reports_html(self._natives()))

    def __repr__(self) -> str:
        return _core.reports_text(self._natives()).rstrip()

    def _repr_html_(self) -> str:
        return _in_frame(_core.reports_html(self._natives()))

    def _natives(self) -> list[_core.EngineReport]:
        return [report._native for report in self]
