import pytest

from service.calls.replies import write_field
from stopline.v1 import generation_pb2 as pb


@pytest.mark.parametrize("length", [0, 122, 123, 16_377, 16_378, 3_000_000])
def test_a_field_made_of_pieces_has_the_bytes_of_the_whole_message(length):
    parts = {"text": "a" * length}, {"token_ids": [7]}
    pieces = [pb.Delta(**part).SerializeToString() for part in parts]
    whole = pb.GenerateResponse(delta=parts[0] | parts[1]).SerializeToString()
    assert write_field(pb.GenerateResponse.DELTA_FIELD_NUMBER, pieces) == whole
