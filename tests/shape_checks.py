"""Enforces the shapes and dtypes that the package's functions annotate.

It differs from jaxtyping with a general type checker in three ways. A call that raises is not
checked, so tests of bad input see the package's own error. NumPy and JAX arrays are
interchangeable, as in JAX. And a function without array annotations is not wrapped, which keeps
tracing fast.
"""

import functools
import inspect
import types
import typing

import jaxtyping
from jaxtyping import AbstractArray, jaxtyped


def install_shape_checks(package):
    """Call it before `package` is imported."""
    # The hook decorates each function and class with what this name returns.
    jaxtyping.jaxtyped = lambda typechecker: add_shape_checks
    jaxtyping.install_import_hook(package, None)


def add_shape_checks(function):
    if not inspect.isfunction(function):
        return function
    annotations = function.__annotations__
    if not any(map(contains_array_type, annotations.values())):
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_and_check(*arguments, **keywords):
        result = function(*arguments, **keywords)
        values = signature.bind(*arguments, **keywords).arguments | {"return": result}
        with jaxtyped("context"):  # in which a named axis must have one size
            for name, value in values.items():
                check_value(f"{function.__qualname__}: {name}", value, annotations.get(name))
        return result

    return call_and_check


def contains_array_type(annotation):
    return is_array_type(annotation) or any(map(is_array_type, typing.get_args(annotation)))


def check_value(name, value, annotation):
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and isinstance(value, tuple) and ... not in members:
        for item, member in zip(value, members, strict=False):
            check_value(name, item, member)
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        options = members if origin in (typing.Union, types.UnionType) else [annotation]
        array_types = [
            make_array_type(each.dtype, each.dim_str) for each in options if is_array_type(each)
        ]
        if array_types and not any(isinstance(value, each) for each in array_types):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {annotation}")


def is_array_type(annotation):
    return isinstance(annotation, type) and issubclass(annotation, AbstractArray)


@functools.cache  # not by annotation: a nested function has new ones each time that it is defined
def make_array_type(dtype, dimensions):
    return dtype[typing.Any, dimensions]
