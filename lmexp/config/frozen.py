"""A resolved config, which nothing can write into."""

from typing import Any, NoReturn


class FrozenConfig(dict[str, Any]):
    """`copy.deepcopy` gives a plain dictionary that may be edited."""

    def __init__(self, node: dict[str, Any]) -> None:
        super().__init__({key: FrozenConfig(each) if isinstance(each, dict) else each for key, each in node.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A run's config is frozen: change a copy of it, and make another run from that.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
