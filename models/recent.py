"""A small cache of the latest results."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps the `capacity` values that were used last."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the key's value, computing it if it is not kept."""
        if key not in self.values:
            while len(self.values) >= self.capacity:
                self.values.popitem(last=False)
            self.values[key] = compute()
        self.values.move_to_end(key)
        return self.values[key]
