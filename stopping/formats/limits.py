"""The limits on a format's size, and the errors by which a format is refused."""

from llguidance import LLParserLimits

MAX_SOURCE_CHARACTERS = 256 * 1024
MAX_PATTERN_CHARACTERS = 8 * 1024
MAX_SCHEMA_DEPTH = 128
MAX_ALTERNATIVES = 512
MAX_SHAPES = 10_000
MAX_COUNT = 1_000_000
# The sets of one object's patternProperties that a name may match at once.
MAX_NAME_CLASSES = 64
# How many different items, or different undeclared names, a container may need.
MAX_DIFFERENT_ITEMS = 256
MAX_DIFFERENT_NAMES = 64
MAX_STATES = 40_000
MAX_REGEX_NODES = 200_000
MAX_REGEX_STEPS = 3_000_000
MAX_LENGTH_TABLE = 2_000_000
MAX_DIVISION_STATES = 4500
MAX_LISTED_MULTIPLES = 20_001
MAX_SHORTEST_BYTES = 16 * 1024
MAX_PLAN_BYTES = 32 * 1024
# Each open bracket keeps all that must follow it, so memory grows with the square of this.
MAX_PLAN_DEPTH = 2000
MAX_WHITE_SPACE = 64
# Parsers and validators recurse, and fail on documents much deeper than this.
MAX_NESTING = 100
# llguidance recurses from rule to rule, with up to 4 KiB of stack for each. This many fit in a thread's usual 8 MiB.
MAX_RULE_CHAIN = 1500

PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=4_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=200_000,
    max_lexer_states=100_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class FormatError(Exception):
    """Why a format cannot be served. `compile_format` adds the field's name."""

    # Where in a schema the cause lies, as a JSON Pointer.
    place: str | None = None


class TooComplex(FormatError):
    """A pattern whose automaton is too large to plan with, though masks may still be possible."""
