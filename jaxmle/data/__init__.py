"""Input tables and arrays: conversion, grouping, label encoding, and the archive format of saved results."""

from jaxmle.data.array_batch import ArrayBatch
from jaxmle.data.frames import convert_to_pandas, get_index_level, is_dataframe
from jaxmle.data.groups import Groups
from jaxmle.data.table import Table

__all__ = ["ArrayBatch", "Groups", "Table", "convert_to_pandas", "get_index_level", "is_dataframe"]
