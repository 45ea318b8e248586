"""Copies of environments for TRL's rewards, which run in other processes and after the environment has been closed."""

import contextlib
import pickle
from typing import Any

import cloudpickle


def take(instance: object) -> bytes:
    """The instance's attributes. One that cannot be pickled, such as an open connection, is left out."""
    slots = [name for kind in type(instance).__mro__ for name in getattr(kind, "__slots__", ())]
    attributes = {}
    for name in [*getattr(instance, "__dict__", ()), *slots]:
        with contextlib.suppress(Exception):  # pickling runs the user's code, which may raise anything
            attributes[name] = cloudpickle.dumps(getattr(instance, name))
    return pickle.dumps(attributes)


def restore(environment_class: Any, snapshot: bytes | None) -> object | None:
    """An instance with the snapshot's attributes, or None for an episode that ended before one was taken."""
    if snapshot is None:
        return None
    # The real instance has freed what it held, so its copy must not do so again.
    harmless: Any = type(environment_class.__name__, (environment_class,), {"__del__": lambda _: None})
    instance = object.__new__(harmless)
    for name, value in pickle.loads(snapshot).items():
        with contextlib.suppress(Exception):  # as above: many a client can be pickled but not unpickled
            object.__setattr__(instance, name, pickle.loads(value))
    return instance
