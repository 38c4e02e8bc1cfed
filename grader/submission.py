"""Take one exercise out of a submission: its function, what that depends on, and nothing else."""

import ast
import builtins
import difflib
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from grader.errors import Failed, NotStarted
from grader.reading import Cell
from grader.statements import GIVEN, Statement, statements_of

MAX_QUOTED = 160  # characters of a source line
MAX_STEPS = 300_000  # in following one exercise's names; a solution takes under 1,000


@dataclass(frozen=True)
class Program:
    statements: list[Statement]
    notices: list[str]

    @property
    def text(self) -> str:
        return "".join(statement.text + "\n" for statement in self.statements)

    def is_same_as(self, text: str) -> bool:
        """Apart from imports, comments, layout and the order of statements."""
        others = statements_of(Cell("", text))
        try:
            return _substance(self.statements) == _substance(others)
        except RecursionError:  # no given code is nested so deeply
            return False

    def locate(self, message: str, path: Path) -> str:
        """Replace each "path:line" by the place in the student's own file."""
        places = [
            f"{statement.cell.place(statement.line + offset)}: `{_quoted(line.strip())}`"
            for statement in self.statements
            for offset, line in enumerate(statement.text.split("\n"))
        ]

        def place(match: re.Match[str]) -> str:
            return places[min(max(int(match[1]), 1), len(places)) - 1]

        return re.sub(rf"{re.escape(str(path))}:(\d+)", place, message)


def _quoted(line: str) -> str:
    if len(line) <= MAX_QUOTED:
        return line
    return textwrap.shorten(line, MAX_QUOTED, placeholder=" …", break_on_hyphens=False)


def _substance(statements: list[Statement]) -> set[str]:
    return {ast.dump(s.tree) for s in statements if s.tree and not s.is_import}


class Submission:
    """Names mean what they would after running the cells from top to bottom, less scratch work."""

    def __init__(self, cells: list[Cell], folder: Path | None = None) -> None:
        self.cells, self.folder = cells, folder
        self.statements = [s for cell in cells if cell.is_code for s in statements_of(cell)]
        self._touching: dict[str, list[int]] = defaultdict(list)
        self._checked_at: dict[str, int] = {}
        for index, statement in enumerate(self.statements):
            for name in statement.defines | statement.mutates:
                self._touching[name].append(index)
            if "check" in statement.calls and statement.cell.origin != "history":
                self._checked_at |= dict.fromkeys(statement.uses_now - statement.calls, index)
        self._last_user = {  # of the functions that are checked, the last to use each name
            name: index
            for index, statement in enumerate(self.statements)
            if statement.functions and any(f in self._checked_at for f in statement.functions)
            for name in statement.uses_later
        }

    def definitions(self, name: str) -> list[Statement]:
        return [self.statements[index] for index in self._defining(name)]

    def _defining(self, name: str) -> list[int]:
        return [i for i in self._touching.get(name, ()) if name in self.statements[i].defines]

    def extract(self, name: str) -> Program:
        if not self.definitions(name):
            raise NotStarted(self._why_missing(name))
        end = self._checked(name)
        caller = Statement(Cell("", ""), 1, calls={name})
        chosen = {i for i, s in enumerate(self.statements) if _is_future(s)}
        wanted, seen, steps = [(name, caller, end)], set(), 0
        missing: set[str] = set()
        final: dict[str, int] = {}
        moved: dict[int, list[int]] = defaultdict(list)
        while wanted:
            used, user, before = need = wanted.pop()
            steps += 1 if need in seen else 1 + len(self._touching.get(used, ()))
            if steps > MAX_STEPS:
                raise Failed(
                    f"`{name}` depends on too much code to follow; remove what it can spare"
                )
            if need in seen:
                continue
            seen.add(need)
            providers = self._providers(used, user, before, is_final=before == end)
            if not providers:
                missing.add(used)
            elif before == end:
                final[used] = max(final.get(used, 0), *providers)
            for index in providers:
                statement = self.statements[index]
                if statement.error:
                    raise Failed(statement.error)
                chosen.add(index)
                if before < index and before != end and not statement.is_import:
                    moved[before].append(index)
                wanted += [(other, statement, index) for other in sorted(statement.uses_now)]
                later = sorted(statement.uses_later)
                wanted += [(other, statement, at) for other in later for at in (before, end)]
                wanted += [(file, statement, end) for file in sorted(statement.imports)]
        notices = [text for used, index in final.items() for text in self._rebound(used, index)]
        if any(used.isidentifier() and not hasattr(builtins, used) for used in missing):
            chosen.update(i for i in self._defining("*") if self.statements[i].is_import)
        statements = [self.statements[index] for index in _in_order(chosen, moved)]
        if supplied := sorted(used for used in missing & GIVEN.keys() if not self._defining(used)):
            lines = "\n".join(GIVEN[used] for used in supplied)
            statements = statements_of(Cell("the set-up cell", lines)) + statements
            notices.append(f"No cell has `{'`, `'.join(lines.splitlines())}`, so it was supplied.")
        statements.sort(key=lambda s: (not _is_future(s), not s.writes_file, not s.is_import))
        return Program(statements, sorted(notices))

    def _checked(self, name: str) -> int:
        """Where the exercise is called: at its last `check`, or else after the last cell."""
        functions = [i for i in self._defining(name) if name in self.statements[i].functions]
        checked = self._checked_at.get(name, -1)
        return checked if checked > max(functions or self._defining(name)) else len(self.statements)

    def _providers(self, name: str, user: Statement, before: int, is_final: bool) -> list[int]:
        """The statement that last gave `name` its value, and those that changed it since."""
        meant = self._meant(name, user)
        if not meant:
            return []
        earlier = [index for index in meant if index < before]
        last_function = max((i for i in meant if name in self.statements[i].functions), default=-1)
        # The last `def` counts even below the check, unless it was written for a later exercise.
        mended = is_final and last_function > max(before, self._last_user.get(name, -1))
        if mended or not earlier:  # if none stands earlier, a cell has been moved down
            if before in meant:
                return []
            earlier, before = meant, len(self.statements)
        if self.statements[earlier[-1]].is_import:
            return self._imports(name, user, meant, earlier[-1])
        first = len(earlier) - 1
        while first and self.statements[earlier[first]].is_block:  # it may not assign at all
            first -= 1
        changes = (i for i in self._touching[name] if earlier[first] < i < before)
        return earlier[first:] + [i for i in changes if name not in self.statements[i].defines]

    def _meant(self, name: str, user: Statement) -> list[int]:
        """The bindings of `name`, less those that cannot be what `user` has in mind."""
        found = {index: self.statements[index] for index in self._defining(name)}
        modules = [i for i, s in found.items() if isinstance(s.tree, ast.Import)]
        if name in user.dotted and modules:  # `T.copy` is TileLang's, whatever `T = 4096` says
            return modules
        if name in user.calls and hasattr(builtins, name):
            return [i for i, s in found.items() if s.is_import or name in s.functions]
        unlikely = {i for i, s in found.items() if name in s.incidental}
        if name in user.calls:
            unlikely |= {i for i, s in found.items() if _assigns_no_function(s, name)}
        return [index for index in found if index not in unlikely] or list(found)

    def _imports(self, name: str, user: Statement, meant: list[int], last: int) -> list[int]:
        """`import a.b` adds to `import a`, and is taken if `a.b` is used."""
        paths = {
            index: tree.names[0].name
            for index in meant
            if isinstance(tree := self.statements[index].tree, ast.Import)
            and not tree.names[0].asname
        }
        used = {path: i for i, path in paths.items() if path == name or path in user.text}
        return list(used.values()) if used and last in paths else [last]

    def _rebound(self, name: str, counted: int) -> list[str]:
        statement, defining = self.statements[counted], self._defining(name)
        functions = [i for i in defining if isinstance(self.statements[i].tree, ast.FunctionDef)]
        if len(functions) > 1 and functions[-1] <= counted:
            last = self.statements[functions[-1]].place
            return [f"`{name}` is defined {len(functions)} times; the last one counts ({last})."]
        others = (self.statements[index] for index in defining if index > counted)
        if other := next((s for s in others if not s.is_import and not s.error), None):
            return [f"`{name}` is taken from {statement.place}, and not from {other.place}."]
        return []

    def _why_missing(self, name: str) -> str:
        for cell in self.cells:
            if found := re.search(rf"\bdef {name}\(", cell.source):
                if not cell.is_code:
                    where = f"{cell.label}, which is markdown or raw text"
                    return f"`{name}` stands in {where}; make it a code cell"
                place = cell.place(cell.source.count("\n", 0, found.start()) + 1)
                return f"`{name}` at {place} is commented out, nested, or under a cell magic"
        functions = [s.tree.name for s in self.statements if isinstance(s.tree, ast.FunctionDef)]
        own = [other for other in functions if not other.endswith("kernel")]
        if similar := difflib.get_close_matches(name, own, n=1, cutoff=0.75):
            return f"no function is named `{name}`; was it renamed to `{similar[0]}`?"
        return f"no function is named `{name}`; if you renamed it, give it that name back"


def _assigns_no_function(statement: Statement, name: str) -> bool:
    """As `f = 3`, `f = f(2)` and `f = check(f)` do, unlike `f = g` and `f = cache(f)`."""
    match statement.tree:
        case ast.Assign(value=ast.Call(ast.Name(called))):
            return called in (name, "check")
        case ast.Assign(value=value):
            return isinstance(value, ast.Constant | ast.BinOp | ast.List | ast.Dict | ast.Compare)
    return False


def _is_future(statement: Statement) -> bool:
    return isinstance(statement.tree, ast.ImportFrom) and statement.tree.module == "__future__"


def _in_order(chosen: set[int], moved: dict[int, list[int]]) -> list[int]:
    """As in the file, except that a statement waits for those below it that it needs."""
    position = {index: float(index) for index in chosen}
    for index in sorted(moved, reverse=True):
        position[index] = max(position[needed] for needed in moved[index]) + 1 / (len(chosen) + 1)
    return sorted(chosen, key=lambda index: (position[index], index))
