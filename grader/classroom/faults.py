"""Name the kind of a failure, so that a class's can be counted."""

import re

_PARTICULARS = (
    (r"^(while being timed: )?at \w+=[^:]*: ", ""),  # the size that showed it
    (r"\(?(cell \d+|[^\s(]+\.(py|txt)), line \d+(: `.*?`)?\)?", "…"),
    (r"^[\d,]+ of [\d,]+ elements are wrong; .*? should be \S+\.( |$)", "Wrong values. "),
    (r"^\w+\(.*?\) gave .*", "A wrong answer."),
    (r"^[\d.]+ µs, .* passes\..*", "Too slow."),
    (r"^(\w+Error): .*", r"\1."),
    (r"^syntax error .*", "A syntax error."),
    (r"^\w+ (accumulates|multiplies|spills) ", r"A kernel \1 "),
    (r"(?<![\w.])-?\d[\d,]*(\.\d+)?(e[+-]?\d+)?(?!\w)", "N"),
)
LONGEST = 160  # characters


def kind(message: str) -> str:
    """The message's first line without what is particular to one student: sizes, places, names."""
    text = message.strip().partition("\n")[0]
    for pattern, replacement in _PARTICULARS:
        text = re.sub(pattern, replacement, text)
    text = text.strip(" …")
    return text if len(text) <= LONGEST else text[:LONGEST].rpartition(" ")[0] + " …"
