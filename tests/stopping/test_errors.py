"""An error knows its fields, wherever it travels, and is still the plain `ValueError` that callers know."""

import copy
import pickle

import pytest

from stopping import Generation, InvalidRequest, Model, Rules, Vocabulary
from stopping.errors import Field, Phrase, invalid, rename_fields


@pytest.mark.parametrize("travel", [lambda error: error, copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_only_the_fields_are_renamed(travel):
    error = travel(
        invalid(Phrase("the size of ", Field("a")), " is a, past ", Field("b"), code="context_length_exceeded")
    )
    assert (str(error), error.args) == ("the size of a is a, past b", ("the size of a is a, past b",))
    assert (error.field, error.code) == ("a", "context_length_exceeded")
    assert rename_fields(error.phrase, str.upper) == "the size of A is a, past B"


def test_a_callers_own_error_has_no_field():
    error = InvalidRequest("a is wrong")
    assert (error.field, error.code, error.phrase) == (None, "invalid_argument", None)


def test_callers_get_plain_strings_which_any_serializer_takes():
    [warning] = Generation(Model(Vocabulary([b"a"]), frozenset(), 4), Rules(max_tokens=9), [0]).warnings
    assert (type(warning), type(invalid("a", " is wrong").args[0])) == (str, str)
