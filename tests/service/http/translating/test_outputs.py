from service.http.translating.outputs import in_order
from stopline.v1 import generation_pb2 as pb


def test_calls_take_their_places_in_the_text_however_much_came_before():
    calls = [pb.ToolCall(id=id, text_offset=offset) for id, offset in (("a", 7), ("b", 9), ("c", 9))]
    parts = in_order(pb.Delta(text="é😀z", tool_calls=calls), text_before=7)
    assert [part if isinstance(part, str) else [part.id] for part in parts] == [["a"], "é😀", ["b"], ["c"], "z"]
