"""How summaries and figures refer to groups."""

import re
from collections.abc import Hashable, Sequence


def get_group_noun(by: Sequence[Hashable], count: int = 2) -> str:
    """Return what `count` groups are called, after the key columns `by`: "subjects", or "site-year combinations"."""
    suffix = "" if count == 1 else "s"
    if all(name == f"axis{position}" for position, name in enumerate(by)):  # the keys of an array batch
        return f"group{suffix}"
    if len(by) == 1 and re.fullmatch(r"[^\W\d]{2}[\w ]*[a-zA-Z]|id|ID", noun := str(by[0])):
        return noun if count == 1 else _pluralize(noun)
    return f"{'-'.join(map(str, by))} combination{suffix}" if len(by) > 1 else f"group{suffix} by {by[0]}"


def format_group_count(by: Sequence[Hashable], count: int) -> str:
    """Return, for example, "40 subjects"."""
    return f"{count:,} {get_group_noun(by, count)}"


def _pluralize(noun: str) -> str:
    """Apply the regular English rules. A noun such as "subjects" or "species" is taken to be plural already."""
    if re.search(r"(ss|us|x|ch|sh)$", noun):
        return f"{noun}es"
    if re.search(r"[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return noun if noun.endswith("s") else f"{noun}s"
