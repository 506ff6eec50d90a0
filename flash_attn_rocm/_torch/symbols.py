"""Questions about sizes that may be a tracer's symbols.

A plain `if` on one binds the traced program to the example's answer, and fails on a size that comes from data. So a
check refuses only what is `surely` wrong, and leaves the rest to the op, which sees numbers. `and`, `or`, `not` and
chained comparisons are such an `if` too: combine conditions with `|` and `&`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from flash_attn_rocm._torch import private

_Function = TypeVar("_Function", bound=Callable[..., object])
_DYNAMO_CANNOT_ASK = torch.__version__ < "2.8"  # It does not know statically_known_true.
_answers: list[bool] = []  # Dynamo traces in one thread at a time.


def run_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def surely(condition: Any) -> bool:
    """Whether the condition holds whatever its symbols turn out to be."""
    if condition is False or condition is True:  # Dynamo would pass a symbol's type off as bool.
        return condition
    if not isinstance(condition, (bool, torch.SymBool)):  # numpy's, or a tensor: torch.jit.trace makes those of sizes.
        return bool(condition)
    if _DYNAMO_CANNOT_ASK and torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_ask_outside_the_trace)
        return _take_answer()
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It is slow to import.

    return statically_known_true(condition)


def is_mistake(condition: Any) -> bool:
    """`surely`, but compiled code guards where it can: only a bad call is traced again, and gets its explanation."""
    if _DYNAMO_CANNOT_ASK or not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return surely(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition) if isinstance(condition, (bool, torch.SymBool)) else bool(condition)


def _ask_outside_the_trace(frame: Any) -> None:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    _answers.append(statically_known_true(frame.get_local("condition").as_fake()))


@run_while_tracing
def _take_answer() -> bool:
    return _answers.pop()


def differ(first: int, second: int) -> bool:
    """Compare sizes that must be equal and that no op compares. If that is open, the traced program asserts it."""
    if surely(first == second):
        return False
    if surely(first != second):
        return True
    private.assert_when_run(first == second)
    return False


def shapes_differ(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether they surely do."""
    if len(first) != len(second):
        return True
    for one, other in zip(first, second, strict=True):  # noqa: SIM110  # `any` takes twice as long.
        if surely(one != other):
            return True
    return False
