"""A response's output items, and the events that build each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from service.http.protocol import Json
from service.http.translating.blocks import Blocks, Kind, is_unfinished
from stopline.v1 import generation_pb2 as pb

# Each event's `type` lacks the prefix "response.", and it has no sequence number yet.
Events = Iterator[Json]
_PARTS = {"trace": "reasoning_text", "text": "output_text"}


class Output:
    def __init__(self, request_id: str, namespaced: Mapping[str, Json]) -> None:
        # The items that are complete.
        self.items: list[Json] = []
        self._request_id, self._namespaced, self._blocks = request_id, namespaced, Blocks()
        self._open: Kind | None = None
        self._texts: list[str] = []

    def add(self, delta: pb.Delta, finish: pb.Finish | None) -> Events:
        for part in self._blocks.read(delta, finish):
            if isinstance(part, pb.ToolCall):
                yield from self._close("completed")
                yield from self._call(part)
                continue
            if part.kind != self._open:
                yield from self._close("completed")
                yield from self._begin(part.kind)
            self._texts.append(part.text)
            yield self._text_event(part.kind, "delta", delta=part.text)
        if finish is None:
            return
        if not (is_unfinished(finish) or finish.tool_calls or self._open == "text"):
            # An empty answer is still an answer: an agent that finds no message asks again.
            yield from self._close("completed")
            yield from self._begin("text")
        yield from self._close("incomplete" if is_unfinished(finish) else "completed")

    def _begin(self, kind: Kind) -> Events:
        self._open, self._texts = kind, []
        yield self._item_event("added", self._item(kind, "in_progress", []))
        yield self._part_event(kind, "content_part.added", part=_part(kind, ""))

    def _close(self, status: str) -> Events:
        if (kind := self._open) is None:
            return
        self._open, part = None, _part(kind, "".join(self._texts))
        yield self._text_event(kind, "done", text=part["text"])
        yield self._part_event(kind, "content_part.done", part=part)
        yield from self._done(self._item(kind, status, [part]))

    def _call(self, call: pb.ToolCall) -> Events:
        item = {"id": self._id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        item |= self._namespaced.get(call.name, {})
        place = {"item_id": item["id"], "output_index": len(self.items)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield {"type": "function_call_arguments.delta", **place, "delta": call.arguments}
        yield {"type": "function_call_arguments.done", **place, "name": item["name"], "arguments": call.arguments}
        yield from self._done(item | {"arguments": call.arguments, "status": "completed"})

    def _done(self, item: Json) -> Events:
        yield self._item_event("done", item)
        self.items.append(item)

    def _item(self, kind: Kind, status: str, content: list[Json]) -> Json:
        head: Json = (
            {"type": "message", "role": "assistant"} if kind == "text" else {"type": "reasoning", "summary": []}
        )
        return {"id": self._open_id(kind), **head, "status": status, "content": content}

    def _item_event(self, step: str, item: Json) -> Json:
        return {"type": f"output_item.{step}", "output_index": len(self.items), "item": item}

    def _part_event(self, kind: Kind, name: str, **fields: object) -> Json:
        place = {"item_id": self._open_id(kind), "output_index": len(self.items), "content_index": 0}
        return {"type": name, **place, **fields}

    def _text_event(self, kind: Kind, step: str, **fields: object) -> Json:
        event = self._part_event(kind, f"{_PARTS[kind]}.{step}", **fields)
        return event | {"logprobs": []} if kind == "text" else event

    def _open_id(self, kind: Kind) -> str:
        return self._id("msg" if kind == "text" else "rs")

    def _id(self, prefix: str) -> str:
        return f"{prefix}_{self._request_id}_{len(self.items)}"


def _part(kind: Kind, text: str) -> Json:
    part: Json = {"type": _PARTS[kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == "text" else part
