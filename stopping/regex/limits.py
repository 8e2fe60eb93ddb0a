"""What one request's stop patterns may cost. Each limit is checked before the work that it guards."""

MAX_PATTERNS = 32
MAX_LENGTH = 1000
"""Characters in one pattern."""
MAX_DEPTH = 50
"""Groups inside one another."""
MAX_REPEAT = 1000
"""The largest number in `{n,m}`, as in RE2."""
MAX_SIZE = 1200
"""Nodes in the automaton of all patterns together: one for each character, class or branch, repeats written out.

At worst, each character visits every node, on the event loop. This limit keeps such a token to a few milliseconds.
"""
MAX_RANGES = 100_000
r"""Character ranges read for all patterns together, which bounds the time to compile them.

`\pL` has about 650. Where case is ignored, each letter that has another case counts as one more.
"""
