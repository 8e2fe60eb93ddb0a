"""The sweep itself takes minutes. These hold that it leaves out no field, and that it can fail."""

import pytest

from bench.sweep.cases import make_cases
from bench.sweep.fields import find_fields
from bench.sweep.judging import Run, faults_of
from bench.sweep.limits import limits
from bench.sweep.sending import Outcome, encode
from bench.sweep.specimens import specimens
from bench.sweep.watching import Cost

SERVED, REFUSED = Outcome("200"), Outcome("400", "stop has 10001 stop strings")


@pytest.fixture(scope="module")
def cases(loaded):
    fields, gaps = find_fields(specimens("model"), loaded)
    made, unused = make_cases(fields, limits("model"))
    assert gaps + unused == []
    return {case.name: case for case in made}


def test_every_field_that_the_server_accepts_has_a_case_that_can_be_sent(cases):
    assert {"Generate steers[].add_stop_strings: count", "/v1/messages tools[].cache_control: full of text"} < {*cases}
    for case in cases.values():
        encode(case.field.route, case.body(4))


def test_a_route_or_a_field_that_no_specimen_reaches_is_reported(loaded):
    some = specimens("model")
    del some["/detokenize"]
    for route in ("Complete", "/v1/messages", "/v1/messages/count_tokens"):
        some[route] = some[route][:1]
    assert {
        "the route /detokenize has no specimen",
        "no specimen of Complete reaches chat.messages[].role",
        "no specimen makes a reader take tool_use_id",
    } < set(find_fields(some, loaded)[1])


@pytest.mark.parametrize(
    ("limit", "past", "fault"),
    [
        (Cost(SERVED, 20, 0.2), REFUSED, ""),
        (Cost(SERVED, 20, 5, tokens=5000), REFUSED, ""),
        (Cost(SERVED, 301), REFUSED, "limit: grew by 301 MB"),
        (Cost(SERVED, seconds=3.1), REFUSED, "limit: took 3.1 s of CPU"),
        (Cost(SERVED, stall=0.3), REFUSED, "limit: stalled for 0.30 s"),
        (Cost(SERVED, seconds=2), REFUSED, "CPU time is more than linear: 0.02 s, then 2.00 s"),
        (Cost(SERVED, 250), REFUSED, "memory is more than linear: 2 MB, then 250 MB"),
        (Cost(Outcome("500")), REFUSED, "limit: failed, with 500 "),
        (Cost(SERVED), SERVED, "past: served, with 200 "),
        (Cost(SERVED), Outcome("400", "no"), "past: the refusal does not name stop: no"),
    ],
)
def test_a_case_fails_for_its_cost_its_growth_or_its_outcome(cases, limit, past, fault):
    runs = [Run("tenth", Cost(SERVED, 2, 0.02)), Run("limit", limit), Run("past", Cost(past))]
    assert next(faults_of(cases["/v1/completions stop: count"], runs), "") == fault
