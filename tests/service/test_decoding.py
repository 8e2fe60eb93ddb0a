"""These also hold what is needed of `json.detect_encoding`, which Python does not document."""

import os

import pytest

from service.decoding import decode_text, open_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def piped(data):
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with open(reading, "rb") as file, open_text(file) as text:
        return text.read()


@pytest.mark.parametrize("read", [decode_text, piped])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("text", ["", "a", "一", "😀 Привет\n"], ids=ascii)
def test_a_byte_order_mark_names_the_encoding_and_is_dropped(read, encoding, text):
    assert read(f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("read", [decode_text, piped])
@pytest.mark.parametrize("text", ["", "a", "é", "一个", "a\0b\nHello\n", "\0\0\0\0{}\n"], ids=ascii)
def test_utf_8_is_not_taken_for_another_encoding(read, text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("encoding", WIDE[:2])
@pytest.mark.parametrize("text", ["a", "Hi\n", "“Why?”\n", "你好 means what?\n", "一 means what?\n"], ids=ascii)
def test_unmarked_utf_16_is_read_however_short_and_whatever_it_opens_with(encoding, text):
    assert piped(text.encode(encoding)) == text


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=ascii)
def test_a_bad_byte_in_utf_8_costs_no_other_line(mark):
    assert piped(mark.encode() + b"a\ncaf\xe9\nb\n") == "a\ncaf\udce9\nb\n"
