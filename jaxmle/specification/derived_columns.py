"""The names of the columns that a model derives from a table."""

from enum import StrEnum, auto


class Role(StrEnum):
    """What a derived column holds for each row of its source column.

    A mask that would be the same in every row is omitted, so that a table with no missing values compiles to a program
    with no test for them.
    """

    #: The value, or its index among the labels. An unobserved entry holds a valid fill value, because a NaN reaches
    #: the gradient even when it is masked.
    ENCODED_VALUE = auto()
    #: Whether the entry is neither a missing value nor a code in `Task.missing`.
    IS_OBSERVED = auto()
    #: For an outcome, whether the entry is a missing value, as opposed to a label code that marks a missed trial.
    IS_MISSING = auto()
    #: For a continuous response, a value from a completed trial of the same group.
    FILL_VALUE = auto()
    #: For a labelled response, the mask of the available options.
    OFFERED_MASK = auto()
    #: For a labelled response that always has two available options, the index of the one that was not chosen.
    UNCHOSEN_INDEX = auto()
    #: For a parameter that varies, the index of the row's level.
    LEVEL = auto()
    #: For a parameter that has a formula, the row of the design matrix. An intercept is omitted unless it is alone.
    DESIGN = auto()
    #: Whether a trial model's state is initialized again before the row.
    IS_RESET = auto()


def make_derived_name(source_name: str, role: Role) -> str:
    """Return the name of the column with `role` that is derived for the column or parameter `source_name`."""
    return f"{source_name}#{role}"
