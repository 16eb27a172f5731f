import enum
from collections.abc import Callable

class Error(Exception): ...
class UsageError(Error, ValueError): ...
class FormatError(Error, ValueError): ...
class IoError(Error, OSError): ...
class LimitError(Error): ...

class Report:
    def text(self) -> str: ...
    def json(self) -> str: ...
    def html(self) -> str: ...
    def save_html(self, path: bytes, /) -> None: ...

class Effects(enum.Flag):
    none = 0
    random = 1
    ordered = 2
    opens_scope = 4
    closes_scope = 8
    unknown = 16

class ScopeKind(enum.Enum):
    grad_mode = 0
    settings = 1
    transform = 2

class Observation:
    def __init__(
        self,
        follows_rule: bool = ...,
        effects: Effects = ...,
        scope: ScopeKind = ...,
        changes_metadata: bool = ...,
        infers_requires_grad: bool = ...,
        written_operands: list[int] = ...,
        constant_operands: list[int] = ...,
    ) -> None: ...

class Use:
    value: int
    def __init__(self, value: int, /) -> None: ...

class Inner:
    graph: int
    def __init__(self, graph: int, /) -> None: ...

class Spelled:
    text: str
    def __init__(self, text: str, /) -> None: ...

class Symbolic:
    def __init__(self, text: str, /) -> None: ...

class Program:
    def declare_symbol(self, name: str, hint: int | None, min: int, max: int) -> None: ...
    def layout(
        self,
        dtype: str,
        device: str,
        extents: list[object],
        requires_grad: bool,
        conjugate: bool,
        negative: bool,
        inference: bool,
        /,
    ) -> int: ...
    def set_settings(
        self,
        grad_enabled: bool,
        inference_mode: bool,
        autocast_cpu: str | None,
        autocast_cuda: str | None,
        default_dtype: str,
    ) -> None: ...
    def begin_graph(self) -> None: ...
    def end_graph(self, outputs: list[object], /) -> int: ...
    def add_input(self, name: str, example: object) -> int: ...
    def add_node(
        self,
        op: str,
        identity: str,
        arguments: list[object],
        names: list[str],
        results: list[object],
        seen: Observation,
        annotation: str,
        name: str,
        source: str,
        module: str,
        why_unknown: str,
        /,
    ) -> int: ...
    def plan(
        self, name: str, target: Target, min_nodes: int, lifts_numbers: bool, /
    ) -> tuple[Plan, Report]: ...

class Compiler:
    def __init__(
        self,
        trains: bool,
        follows_eager_draws: bool,
        writes_cpp_wrapper: bool,
        freezes_weights: bool,
        records_cuda_graphs: bool,
    ) -> None: ...

class Target:
    obstacle: str
    @staticmethod
    def exported() -> Target: ...
    @staticmethod
    def one_graph(compiler: Compiler, /) -> Target: ...
    @staticmethod
    def functions(compiler: Compiler, /) -> Target: ...

class Run:
    begin: int
    end: int
    operands: list[int]
    results: list[int]

class PlannedCall(Run):
    body: int
    numbers: list[float]

class OperandPlace:
    node: int

class PlannedGraph:
    source: int
    run: Run | None
    is_marked: bool
    calls: list[PlannedCall]
    replaced: list[tuple[OperandPlace, int]]
    lifted: list[OperandPlace]
    copied_operands: list[int]
    written_back: list[int]
    separate_results: list[int]
    detached_results: list[int]

class Piece:
    graph: PlannedGraph
    runs_in_driver: bool

class Plan:
    graphs: list[PlannedGraph]
    pieces: list[Piece]
    obstacle: str

def fold_file(
    file: bytes, output: bytes, model: str, pure: list[str], min_nodes: int, lift_numbers: bool, /
) -> Report: ...
def run_command(arguments: list[bytes], /) -> int: ...
def set_logs(spec: str, /) -> None: ...
def log(message: str, /) -> None: ...
def set_log_handler(handler: Callable[[str, int, str], None] | None) -> None: ...
def knows_dtype(name: str, /) -> bool: ...
def knows_operator(name: str, /) -> bool: ...
def can_lift_number(op: str, dtype: str, device: str, rank: int, /) -> bool: ...
def hidden_effects(op: str, /) -> list[tuple[list[str], Effects, list[str]]]: ...
def user_source_line(stack: str, /) -> str: ...
