"""The strings that people write under each format come through, and those that a parser refuses do not."""

import json
import random

import pytest
from pydantic import AnyUrl

from stopping.formats.automaton import determinize
from stopping.formats.patterns import read_pattern
from stopping.formats.regexes import RegexTable
from stopping.formats.string_formats import STRING_FORMATS
from tests.stopping.formats.checkers import CHECKERS
from tests.stopping.formats.driving import accepts, compiled, land_badly, single_bytes


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        (
            "uri",
            "news:comp.lang.c magnet:?xt=urn:a h:a httpx:a file:/etc/hosts sqlite:///a.db http://[::1]:80/ "
            "https://xn--bcher-kva.example./ http://my_host/ postgres://me:p%40ss!@db/a https://a--b.test",
            "a: http:a HTTPS:/a http:// http:///a http://a:65536 http://1.2.3.999 //a.test a/b http://a/é http://a/%z",
        ),
        ("uri-reference", "//a.test/b?c a%20b/c ../a+b a//b @a #a ?a /", "1:a /%z a#b#c"),
        ("iri", "http://bücher.example/é?終#🌍", "é http://a/<"),
        ("ipv6", "::ffff:192.0.2.1 1:2:3:4:5:6:1.2.3.4 1::1.2.3.4", "1:2:3:4:5:6:7:1.2.3.4 ::1.2.3.256 :1.2.3.4"),
        ("hostname", "a--b.test abc--d.test", "ab--c.test a-.test -a"),
        ("relative-json-pointer", "0 10/a~1b 1#", "01 /a 1#/a"),
        ("uri-template", "/a/{b}{?c,d*} {+e:3}", "{} {a a} {a..b}"),
        (
            "regex",
            r"^[a-zA-Z0-9-_]{3,16}$ (?:a|(b(c)))+?\.\d{2,} ^(?=.*[^\s-])\bé [\w.-]* a{10,15}",
            r"( a** [z-a] a{3,2} [] [\w-.] ^* \q \- (?=a)* (?i)a",
        ),
    ],
)
def test_a_format_allows_what_people_write(name, good, bad):
    format = compiled({"type": "string", "format": name})
    assert [text for text in f"{good} {bad}".split() if accepts(format, json.dumps(text))] == good.split()
    for text in good.split():
        CHECKERS[name](text)


def test_a_uri_loads_as_a_url():
    format, rng = compiled({"type": "string", "format": "uri"}), random.Random(0)
    for spare in range(40):
        AnyUrl(json.loads(land_badly(format, rng, spare, single_bytes())))


@pytest.mark.slow
def test_a_uri_may_have_a_pattern_that_counts():
    regexes = RegexTable()
    parts = [read_pattern(regexes, pattern, whole=True) for pattern in (STRING_FORMATS["uri"], ".{1,200}")]
    assert determinize(regexes, regexes.both(parts)).matches("https://example.com")
