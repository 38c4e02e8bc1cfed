"""Tell an answer that was copied from the public solution, without having the solution.

Code becomes a row of tokens without its comments, layout and numbers, and every run of a few
tokens gets a short hash. An exercise's fingerprint is the hashes that its answer adds to the
handout. A second one also forgets the names, and so survives renaming.
"""

import ast
import io
import json
import keyword
import tokenize
import zlib
from collections.abc import Iterator

from grader import catalogue
from grader.declarations import Lab
from grader.statements import Statement
from grader.submission import Program, Submission

STORED = catalogue.PACKAGE / "exercises" / "fingerprints.json"
RUN = 12  # tokens
KEEP_ONE_IN = 2  # by the hash, so that both sides keep the same ones
# A shorter answer has too few right forms for a match to mean anything.
FEWEST_HASHES = 40
COPIED = 0.85  # the share of a fingerprint from which an answer is reported


def _tokens(statement: Statement, kind: str) -> Iterator[str]:
    if not statement.tree or statement.is_import:
        return
    after_dot = False
    for token in tokenize.generate_tokens(io.StringIO(ast.unparse(statement.tree)).readline):
        if token.type == tokenize.NAME:
            kept = kind == "named" or after_dot or keyword.iskeyword(token.string)
            yield token.string if kept else "name"
        elif token.type == tokenize.NUMBER:
            yield "0"
        elif token.type == tokenize.OP and token.string not in "(){}":  # Pythons differ on those
            yield token.string
        after_dot = token.string == "."


def _hashes(statements: list[Statement], kind: str) -> set[str]:
    found = set()
    for tokens in (list(_tokens(statement, kind)) for statement in statements):
        for start in range(len(tokens) - RUN + 1):
            found.add(zlib.crc32(" ".join(tokens[start : start + RUN]).encode()))
    return {f"{value >> 12:05x}" for value in found if value % KEEP_ONE_IN == 0}


def fingerprints(lab: Lab, solved: Submission, untouched: Submission) -> dict[str, dict[str, str]]:
    """What an earlier exercise added, such as a helper that this one calls, counts only there."""
    found: dict[str, dict[str, str]] = {}
    for kind in ("named", "nameless"):
        seen = _hashes(untouched.statements, kind)
        for exercise in lab.exercises:
            own = _hashes(solved.extract(exercise.name).statements, kind) - seen
            seen |= own
            if len(own) >= FEWEST_HASHES and not exercise.debug:
                found.setdefault(exercise.name, {})[kind] = " ".join(sorted(own))
    return found


def likeness(lab: Lab, exercise: str, program: Program) -> float:
    """The share of the solution that stands in `program`, or 0 if that is too short to tell."""
    shares = [0.0]
    stored = json.loads(STORED.read_text())["labs"].get(lab.name, {}).get(exercise, {})
    for kind, text in stored.items():
        wanted = set(text.split())
        shares.append(len(wanted & _hashes(program.statements, kind)) / len(wanted))
    return round(max(shares), 2)
