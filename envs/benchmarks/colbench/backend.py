"""Scores a function by the share of calls on which it agrees with the reference."""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass

from counterturn.envs.benchmarks.colbench import harness
from counterturn.envs.benchmarks.colbench.tasks import Task
from counterturn.envs.core.errors import RunError
from counterturn.envs.core.protocol import Step
from counterturn.envs.jail.run import Jail
from counterturn.envs.jail.watch import JailLimits

HARNESS = inspect.getsource(harness)
FENCED = re.compile(r"```[\w+-]*[ \t\r]*\n(.*?)(?:```[ \t\r]*$|^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
DEFINES = re.compile(r"^[ \t]*(?:def|class|import|from) ", re.MULTILINE)


def code_in(answer: str) -> str:
    """Extracts an answer's code: the fenced blocks that define something, else the first block, else all the text."""
    blocks = [textwrap.dedent(block) for block in FENCED.findall(answer)]
    if blocks:
        return "\n".join(filter(DEFINES.search, blocks)) or blocks[0]
    return textwrap.dedent(answer.lstrip("* ")).strip().strip("`").removeprefix("python ")


def bare_call(case: str, reference: str) -> str | None:
    """Strips the expected result from a test case, so that `f(2) == 4` becomes `f(2)`.

    Returns None unless the case calls something that the reference defines.
    """
    try:
        (statement,) = ast.parse(case.strip()).body
        definitions = list(ast.walk(ast.parse(reference)))
    except (SyntaxError, ValueError):
        return None
    if not isinstance(statement, ast.Expr | ast.Assert):
        return None
    names = {
        node.name for node in definitions if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    names |= {node.id for node in definitions if isinstance(node, ast.Name) and not node.col_offset}  # f = lambda ...

    def calls(node: ast.AST) -> list[ast.expr]:
        """Returns the outermost calls under `node` of names that the reference defines."""
        if isinstance(node, ast.Call) and re.split(r"\W", ast.unparse(node.func))[0] in names:
            return [node]
        return [call for child in ast.iter_child_nodes(node) for call in calls(child)]

    whole = statement.value if isinstance(statement, ast.Expr) else statement.test
    if not (found := calls(whole)):
        return None
    compares = any(isinstance(node, ast.Compare) for node in ast.walk(whole))
    return ", ".join(map(ast.unparse, found if compares else [whole]))


@dataclass(frozen=True)
class Tester:
    """Runs the policy's function and the reference in jails, and compares their results."""

    jail: Jail
    limits: JailLimits
    call_seconds: float

    def score(self, task: Task, code: str) -> Step:
        """Returns the final step, whose reward is the share of test cases on which `code` agrees with the reference.

        The reference runs in a jail of its own, under the same conditions and apart from the policy's code. Cases for
        which it gives no value, or no stable one, are dropped. If none is left, this raises `RunError`.
        """
        calls = [call for case in task.calls if (call := bare_call(case, task.reference))]
        before, _ = self.results(task.reference, calls)
        cases = [(call, line) for call, line in zip(calls, before, strict=True) if line.startswith(harness.VALUE)]
        if not cases:
            raise RunError(f"{task.where}: the reference gives no value for any test case ({', '.join(before[:1])}).")
        calls = [call for call, _ in cases]
        expected = [line for _, line in cases]
        given, limit = self.results(code, calls)
        passed = [result == line for result, line in zip(given, expected, strict=True)]
        if not all(passed):  # No answer can match a result that changes from one run to the next.
            after, _ = self.results(task.reference, calls)
            passed = [right for right, first, second in zip(passed, expected, after, strict=True) if first == second]
        if not passed:
            raise RunError(f"{task.where}: the reference gives other results each time that it runs.")
        return Step(
            reward=sum(passed) / len(passed),
            done=True,
            success=all(passed),
            truncated=limit is not None,
            info={"passed": sum(passed), "cases": len(passed), "limit": limit},
            metrics={"dropped_cases": len(task.calls) - len(passed)},
        )

    def results(self, code: str, calls: list[str]) -> tuple[list[str], str | None]:
        """Runs the calls in a jail. Returns a result line for each (empty if none came), and any limit that was hit."""
        outcome = self.jail.run(HARNESS, {"code": code, "calls": calls, "seconds": self.call_seconds}, self.limits)
        lines = (outcome.out.decode(errors="replace").split("\n") + [""] * len(calls))[: len(calls)]
        reached = (limit for limit in ("time", "memory") if f"{harness.LIMIT} {limit}" in lines)
        return lines, outcome.limit or next(reached, None)
