"""Checks of single arguments. Each returns the value in its plain form, or raises with its name."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from algosel.errors import ArgumentError, ArgumentTypeError

LARGEST_SIZE = 2**31 - 1  # kernels hold each single dimension in an int32

Sides = tuple[int, ...]  # height and width, after the depth if there is one


def as_integer(name: str, value: Any, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, got {number}")
    return number


def as_size(name: str, value: Any, least: int) -> int:
    number = as_integer(name, value, least)
    if number > LARGEST_SIZE:
        raise ArgumentError(f"{name} must be at most {LARGEST_SIZE}, got {number}")
    return number


def as_list(value: Any) -> list[Any]:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return list(value) if is_sequence or getattr(value, "ndim", 0) == 1 else [value]


def as_sides(name: str, value: Any, least: int, rank: int) -> Sides:
    items = as_list(value)
    if len(items) not in (1, rank):
        raise ArgumentError(
            f"{name} must be one integer{('', ' or two', ' or three')[rank - 1]}, got {value!r}"
        )
    return tuple([as_size(name, item, least) for item in items]) * (rank // len(items))


def as_flag(name: str, value: Any) -> bool:
    if getattr(value, "shape", None) or value not in (True, False):
        raise ArgumentTypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: Any, valid: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in valid:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, valid))}; got {value!r}")
