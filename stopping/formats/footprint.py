"""How much memory a compiled format or tool takes, so that caches and admission can count it."""

from __future__ import annotations

import gc
import sys

# The allocator's rounding.
_OVERHEAD = 8
# What `sys.getsizeof` leaves out of an instance that has attributes.
_ATTRIBUTES = 288
_PLAIN = (tuple, list, dict, set, frozenset, str, bytes, int, float)


def footprint(*roots: object) -> int:
    """The bytes of all data that `roots` reach. They must be plain data, as a pickle's is."""
    seen: set[int] = set()
    total, layer = 0, list(roots)
    while layer:
        fresh = {id(each): each for each in layer if id(each) not in seen and not isinstance(each, type)}
        seen.update(fresh)
        found = fresh.values()
        total += sum(map(sys.getsizeof, found)) + _OVERHEAD * len(found)
        total += _ATTRIBUTES * sum(not isinstance(each, _PLAIN) for each in found)
        layer = gc.get_referents(*found)
        # The collector skips the keys of a dict that has only strings for keys.
        layer += [key for each in found if isinstance(each, dict) for key in each]
    return total
