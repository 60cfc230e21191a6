"""Refuses grammars that would take xgrammar many seconds, before it sees them."""

import json
import re
from typing import Any

MAX_CHARACTERS = 256 * 1024
MAX_REGEX_CHARACTERS = 16 * 1024
MAX_REGEX_DEPTH = 64
# Its time grows with the square of an object's optional properties.
MAX_OPTIONAL_PROPERTIES = 500
# ((.{0,50}){50}){50} stalls the engine for seconds at every token.
MAX_NESTED_REPEATS = 10_000

_REGEX_PART = re.compile(
    r"\\.|\[(?:\\.|[^\]\\])*\]?|\{(?:\d{1,9},)?(?P<count>\d{1,9}),?\}|.", re.DOTALL
)


def objection(field: str, value: Any) -> str | None:
    """Why this field of `structured_outputs` is too large, if it is."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    limit = MAX_REGEX_CHARACTERS if field == "regex" else MAX_CHARACTERS
    if len(text) > limit:
        return f"has {len(text)} characters, but at most {limit} are supported"
    if field == "regex":
        return _regex_objection(text)
    if field not in ("json", "structural_tag"):
        return None
    found: list[str | None] = []
    try:
        json.loads(text, object_hook=lambda node: _visit(node, found))
    except json.JSONDecodeError:
        return None  # vLLM says what is wrong with it
    except ValueError:
        return "has a number with more digits than Python reads"
    return next(filter(None, found), None)


def _visit(node: dict[str, Any], found: list[str | None]) -> dict[str, Any]:
    properties, required = node.get("properties"), node.get("required")
    if isinstance(properties, dict):
        optional = len(properties) - (
            len(required) if isinstance(required, list) else 0
        )
        if optional > MAX_OPTIONAL_PROPERTIES:
            found.append(
                f"has an object with {optional} optional properties, but at most "
                f"{MAX_OPTIONAL_PROPERTIES} are supported"
            )
    if isinstance(pattern := node.get("pattern"), str):
        found.append(objection("regex", pattern))
    return node


def _regex_objection(pattern: str) -> str | None:
    repeats, last = [1], 1  # for each open group, and for the item just read
    for part in _REGEX_PART.finditer(pattern):
        if part["count"]:
            nested, last = last > 1, last * int(part["count"])
            if nested and last > MAX_NESTED_REPEATS:
                return f"nests repeats that multiply to more than {MAX_NESTED_REPEATS}"
        elif part[0] == ")" and len(repeats) > 1:
            last = repeats.pop()
        else:
            last = 1
            if part[0] == "(":
                repeats.append(1)
            if len(repeats) > MAX_REGEX_DEPTH + 1:
                return f"nests groups more than {MAX_REGEX_DEPTH} deep"
        repeats[-1] = max(repeats[-1], last)
    return None
