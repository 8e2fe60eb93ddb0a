import pytest

from service.errors import CallError
from service.grpc.parsing import MAX_FIELDS, MAX_NUMBERS, parse
from stopline.v1 import generation_pb2 as pb


@pytest.mark.parametrize(
    ("start", "field"),
    [
        ({"chat": {"messages": [{"role": "user"}]}}, "chat.messages"),
        ({"stopping": {"stop_strings": ["a"]}}, "stopping.stop_strings"),
        ({"sampling": {"logit_bias": {1: 2}}}, "sampling.logit_bias"),
    ],
)
def test_too_many_fields_are_refused_by_the_name_of_their_list(start, field):
    # A message that follows another adds to its lists.
    one, outer = pb.Start(**start).ListFields()[0][1].SerializeToString(), field.partition(".")[0]
    data = wrapped(1, wrapped(pb.Start.DESCRIPTOR.fields_by_name[outer].number, one * MAX_FIELDS))
    with pytest.raises(CallError) as caught:
        parse(pb.CompleteRequest, data)
    assert caught.value.field == field


def test_the_numbers_in_packed_lists_are_counted_together():
    def message(last):
        lists = (wrapped(2, wrapped(1, b"\x80\x01" * count)) for count in (MAX_NUMBERS - 5, last))
        return wrapped(1, b"".join(lists))

    assert len(parse(pb.CompleteRequest, message(5)).start.tokens.ids) == MAX_NUMBERS
    with pytest.raises(CallError, match=rf"^tokens\.ids takes the message past {MAX_NUMBERS} numbers"):
        parse(pb.CompleteRequest, message(6))


def wrapped(number, data):
    return bytes([number << 3 | 2]) + pb.Start(resume_token=data).SerializeToString()[1:]


def test_a_long_message_with_few_fields_parses_as_it_is_and_a_cut_one_does_not():
    start = {"tokens": {"ids": range(MAX_FIELDS * 2)}, "sampling": {"top_p": 0.5, "seed": 2**63}, "priority": -1}
    request = pb.CompleteRequest(start=start)
    assert parse(pb.CompleteRequest, request.SerializeToString()) == request
    with pytest.raises(CallError, match="not a valid CompleteRequest"):
        parse(pb.CompleteRequest, request.SerializeToString()[:-5])


def test_a_replay_may_have_an_intervention_at_every_token_of_the_context():
    items = [{"position": at, "refused_token_id": 1} for at in range(1, MAX_FIELDS // 2)]
    request = pb.CompleteRequest(start={"replay": {"interventions": items}})
    assert parse(pb.CompleteRequest, request.SerializeToString(), context=len(items)) == request
