"""Stop patterns: RE2-style regular expressions, matched against a stream in time linear in its length.

`syntax` reads a pattern into a `tree` over sets of `characters`, `program` joins the trees into one automaton, and
`scanner` runs it. `limits` holds what a request may ask for.
"""

from stopping.regex.program import Patterns, compile_patterns
from stopping.regex.scanner import PatternScanner

__all__ = ["PatternScanner", "Patterns", "compile_patterns"]
