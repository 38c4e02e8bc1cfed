"""A submission's top-level statements, with the names that each defines, changes and uses."""

import ast
import inspect
import re
import symtable
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from grader.reading import Cell

TRANSPARENT_MAGICS = ("time", "capture", "prun")  # they run their cell as ordinary Python
MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
GIVEN = {  # what the set-up cells provide, for a notebook that has lost its own
    "T": "import tilelang.language as T",
    "tl": "import triton.language as tl",
    "device": 'device = "cuda"',  # which the simulator accepts too
    "get_ipython": "from IPython import get_ipython",
    "launch": "from tirx_kernels import launch",
    **{
        name: f"import {name}"
        for name in ("functools", "math", "statistics", "tilelang", "time", "torch", "triton")
    },
    **{
        name: f"from tirx_kernels.tirx_lite import {name}"
        for name in (
            "HAND_SYNCHRONISED",
            "Epilogue",
            "Ring",
            "Roles",
            "TileScheduler",
            "per_thread",
        )
    },
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_COMMENT_OR_STRING = re.compile(
    r"""#.*|("{3}|'{3})(?:[^\\]|\\[\s\S]?)*?(?:\1|\Z)|(["'])(?:[^\\\n]|\\[\s\S]?)*?(?:\2|$)""", re.M
)
_CELL_MAGIC = re.compile(r"(?:[ \t]*+(?:#.*)?\n)*+[ \t]*%%(\w+)(.*)")
_LINE_MAGIC = re.compile(r"([ \t]*+)(?:%time +(?=\w)|([\w, ]++= *)?[%!?].*|[\w.*]++\?+ *$)")
_FRESH_START = ("def ", "class ", "@", "import ", "from ")
_PASTED = {
    "\xa0": "a non-breaking space",
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "a smart quote"),
}


@dataclass(eq=False)
class Statement:
    cell: Cell
    line: int
    text: str = ""
    tree: ast.stmt | None = None
    error: str = ""  # for a cell that does not parse, which stands as one statement
    writes_file: bool = False  # it defines the file's name
    defines: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)  # those of `defines` made by def or class
    incidental: set[str] = field(default_factory=set)  # those bound in passing, as by a loop
    mutates: set[str] = field(default_factory=set)
    uses_now: set[str] = field(default_factory=set)
    uses_later: set[str] = field(default_factory=set)  # when a function that it defines is called
    calls: set[str] = field(default_factory=set)
    dotted: set[str] = field(default_factory=set)  # as in `name.attribute`
    imports: set[str] = field(default_factory=set)  # as file names, which a cell may have written

    @property
    def is_import(self) -> bool:
        return isinstance(self.tree, ast.Import | ast.ImportFrom)

    @property
    def is_block(self) -> bool:
        return isinstance(self.tree, ast.If | ast.Try | ast.For | ast.While | ast.Match)

    @property
    def place(self) -> str:
        return self.cell.place(self.line)


def statements_of(cell: Cell) -> list[Statement]:
    source, start, kind = re.sub(r"\r\n?", "\n", cell.source), 0, "time"
    while kind in TRANSPARENT_MAGICS and (magic := _CELL_MAGIC.match(source, start)):
        kind, arguments, start = magic[1], magic[2], magic.end() + 1
    cell = replace(cell, first_line=cell.first_line + source.count("\n", 0, start))
    source = source[start:]
    if kind not in TRANSPARENT_MAGICS:
        return _written_file(arguments, source, cell) if kind in ("writefile", "file") else []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source, tree = _parse(source)
            lines = source.encode().split(b"\n")  # a node's columns count bytes
            return [found for node in tree.body for found in _unwrap(node, lines, cell)]
    except _UNPARSABLE as error:
        pieces = list(_pieces(source, cell)) if cell.origin == "script" else []
        if len(pieces) > 1:
            return [statement for piece in pieces for statement in statements_of(piece)]
        return [_broken(source, cell, error)]


def _parse(source: str) -> tuple[str, ast.Module]:
    """Drop IPython's additions, keeping every line's number.

    IPython's own handling of magics takes quadratic time, and gives up after 500 of them.
    """
    try:
        return source, ast.parse(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import classic_prompt, ipython_prompt, leading_indent

    lines = re.findall(r".*\n", source + "\n")
    blank = next((index for index, line in enumerate(lines) if line.strip()), 0)
    source = "\n" * blank + "".join(ipython_prompt(classic_prompt(leading_indent(lines[blank:]))))
    lines, depth, continued, in_magic = source.split("\n"), 0, False, False
    for index, code in enumerate(_masked(source).split("\n")):
        line = lines[index]
        if in_magic and continued:
            lines[index] = ""
        elif depth <= 0 and not continued and (magic := _LINE_MAGIC.match(code)):
            timed = line[magic.end() :]
            lines[index] = magic[1] + (timed or (f"{magic[2]}None" if magic[2] else "pass"))
            depth, in_magic = _opened(code) if timed else 0, not timed
        else:
            depth, in_magic = depth + _opened(code), False
        continued = code.endswith("\\")
    source = "\n".join(lines)
    return source, ast.parse(source)


def _masked(source: str) -> str:
    """The same lines and columns, with comments blank and strings filled with `$`."""

    def mask(found: re.Match[str]) -> str:
        text = found[0]
        return " " * len(text) if text[0] == "#" else text[0] + re.sub(".", "$", text[1:])

    return _COMMENT_OR_STRING.sub(mask, source)


def _opened(code: str) -> int:
    return sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))


def _pieces(source: str, cell: Cell) -> Iterator[Cell]:
    """Guess the cells of a script, so that one mistake does not cost all of it."""
    lines, codes = source.split("\n"), _masked(source).split("\n")
    starts, previous = [0], ""
    for index, code in enumerate(codes):
        if not re.match(r"(?!(else|elif|except|finally)\b)[^\s)\]}$]", code):
            continue
        after_gap = not codes[index - 1].strip()
        fresh = after_gap or code.startswith(_FRESH_START) or previous.startswith("import ")
        if index and fresh and not previous.startswith("@"):
            starts.append(index)
        previous = code
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        yield Cell(cell.label, "\n".join(lines[start:end]), first_line=cell.first_line + start)


def _broken(source: str, cell: Cell, error: Exception) -> Statement:
    """The cell never ran, so only its `def`s displace what other cells define."""
    line = min(getattr(error, "lineno", None) or 1, source.count("\n") + 1)
    reason = error.msg if isinstance(error, SyntaxError) else "it cannot be parsed"
    code = _masked(source)
    if re.search(r"^<{7} ", code, re.M):
        reason = "the cell holds merge conflict markers (<<<<<<<); finish the merge"
    elif odd := re.search(r"character.*U\+(\w+)", reason):
        character = chr(int(odd[1], 16))
        what = _PASTED.get(character) or unicodedata.name(character, "a control character").lower()
        reason += f", {what}, such as pasting from a web page or a PDF leaves; type it again"
    elif isinstance(error, IndentationError) and {" ", "\t"} <= {x[:1] for x in code.split("\n")}:
        reason += "; the cell is indented with both tabs and spaces, so replace the tabs"
    statement = Statement(cell, line, error=f"syntax error at {cell.place(line)}: {reason}")
    for text in code.split("\n"):
        if found := re.match(r"(\W*+)(?:def|class)\s+(\w+)", text):
            indented = found[1].startswith((" ", "\t"))
            (statement.incidental if indented else statement.functions).add(found[2])
        elif found := re.match(r"(?:import|from\s+\S+\s+import)\s(.*)|([\w, ]++)=(?!=)", text):
            bound = (part.split() for part in (found[1] or found[2] or "").split(","))
            statement.incidental |= {words[-1].partition(".")[0] for words in bound if words}
    statement.incidental -= statement.functions
    statement.defines = statement.functions | statement.incidental
    return statement


def _written_file(arguments: str, body: str, cell: Cell) -> list[Statement]:
    """`%%writefile helper.py` becomes code that writes it beside the program, to be imported."""
    *options, path = arguments.split() or [""]
    if not (found := re.fullmatch(r"\w+\.py", path.strip("'\"").rpartition("/")[2])):
        return []
    name, appends = found[0], bool({"-a", "--append"} & {*options})
    text = (
        "import pathlib as _p, sys as _s; _d = _p.Path(__file__).with_name('written'); "
        "_d.mkdir(exist_ok=True); _s.path.insert(0, str(_d)); "
        f"_f = open(_d / {name!r}, {'a' if appends else 'w'!r}, encoding='utf-8'); "
        f"print({body!r}, file=_f); _f.close()"
    )
    statement = Statement(cell, 0, text, ast.Expr(ast.Constant(body)), writes_file=True)
    (statement.mutates if appends else statement.defines).add(name)
    if not _CELL_MAGIC.match(body):
        for part in statements_of(replace(cell, source=body, origin="notebook")):
            statement.imports |= part.imports
            statement.error = statement.error or part.error
    return [statement]


def _unwrap(node: ast.stmt, lines: list[bytes], cell: Cell) -> list[Statement]:
    """Free what an exercise may need from what it does not, where one statement holds both."""
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            inner = [found for child in node.body for found in _unwrap(child, lines, cell)]
            for statement in inner:
                if not statement.is_import:
                    statement.incidental = statement.defines - statement.functions
            return inner
        case ast.Import([_, _, *_]):
            parts = (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
            return [_analyse(part, ast.unparse(part), cell, node.lineno) for part in parts]
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", [])))
    own = lines[first - 1 : node.end_lineno]
    indent = own[0][: node.col_offset] if own[0][: node.col_offset].isspace() else b""
    own[-1] = own[-1][: node.end_col_offset]
    own = [own[0][node.col_offset :], *(line.removeprefix(indent) for line in own[1:])]
    found = [_analyse(node, b"\n".join(own).decode(), cell, first)]
    for part in _top_level(node) if found[0].is_block else ():
        if isinstance(part, ast.Import) and ast.unparse(part) in GIVEN.values():
            # Here it needs no guard, and the guard may install or mount things.
            found += _unwrap(part, lines, cell)
            found[0].defines -= found[-1].defines
    return found


def _analyse(node: ast.stmt, text: str, cell: Cell, line: int) -> Statement:
    statement = Statement(cell, line, text, node)
    try:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = compile(text, cell.label, "exec", flags, dont_inherit=True)
    except SyntaxError as error:  # such as `return` outside a function, which the parser allows
        error.lineno = line + (error.lineno or 1) - 1
        raise
    if code.co_flags & inspect.CO_COROUTINE:
        statement.error = (
            f"`await` at {statement.place} works only in a notebook; use asyncio.run(...)"
        )
    else:
        _note_uses(statement, symtable.symtable(text, cell.label, "exec"), later=False)
    _note_names(statement, node)
    for part in ast.walk(node):
        match part:
            case ast.Call(ast.Name(name)):
                statement.calls.add(name)
            case ast.Attribute(ast.Name(name)):
                statement.dotted.add(name)
            case ast.Import(aliases):
                statement.imports |= {f"{alias.name}.py" for alias in aliases}
            case ast.ImportFrom(module):
                statement.imports.add(f"{module}.py")
    return statement


def _top_level(root: ast.AST) -> Iterator[ast.AST]:
    """The nodes outside any function, with a value before the target that it is assigned to."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
            first = getattr(node, "value", None) or getattr(node, "iter", None)
            children = sorted(ast.iter_child_nodes(node), key=lambda child: child is not first)
            stack += reversed(children)


def _note_names(statement: Statement, root: ast.stmt) -> None:
    read: set[str] = set()
    for node in _top_level(root):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                statement.defines.add(name)
                statement.functions.add(name)
            case ast.alias(name, asname):
                statement.defines.add(asname or name.partition(".")[0])
            case ast.Name(name, ast.Store()):
                statement.defines.add(name)
                if name not in read:  # a block that sets it before reading it needs no earlier one
                    statement.uses_now.discard(name)
            case ast.Name(name) | ast.AugAssign(ast.Name(name)) if name not in statement.defines:
                read.add(name)
                statement.uses_now |= {name} if isinstance(node, ast.AugAssign) else set()
            case ast.For(target) | ast.withitem(_, ast.expr() as target):
                statement.incidental |= _names(target)
            case ast.comprehension(target, source):  # Python 3.12 lists it among the globals
                statement.uses_now -= _names(target) - _names(source)
            case ast.Subscript(owner, ctx=ast.Store()) | ast.Attribute(owner, ctx=ast.Store()):
                statement.mutates |= _root_name(owner)
            case ast.Call(ast.Attribute(owner, method)) if method in MUTATORS:
                statement.mutates |= _root_name(owner)


def _names(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _root_name(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _note_uses(statement: Statement, table: symtable.SymbolTable, later: bool) -> None:
    """A function's own `a` is not the notebook's `a`: only Python's symbol table can tell."""
    names = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    (statement.uses_later if later else statement.uses_now).update(names)
    for child in table.get_children():
        runs_at_once = child.get_name() in ("listcomp", "setcomp", "dictcomp", "genexpr")
        is_function = isinstance(child, symtable.Function) and not runs_at_once
        _note_uses(statement, child, later or is_function)
