"""What a reference leads to. Each target has the title "meant", and each decoy has another."""

import json

import pytest

from stopping.formats.limits import FormatError
from stopping.formats.references import References

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema"}
MEANT, DECOY = {"title": "meant"}, {"title": "decoy"}
KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")


def parts(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts(inner)


def target(document):
    root = json.loads(json.dumps(document))
    [(schema, keyword)] = [(part, keyword) for part in parts(root) for keyword in KEYWORDS if keyword in part]
    return References(root).resolve(schema, keyword)


def ref(reference):
    return {"not": {"$ref": reference}}


def defs(**schemas):
    return {"definitions": schemas}


@pytest.mark.parametrize(
    "document",
    [
        MEANT | ref("#"),
        MEANT | ref(""),
        ref("#/definitions/a~1b~0%25/anyOf/1") | defs(**{"a/b~%": {"anyOf": [DECOY, MEANT]}}),
        ref("#/components/schemas/a") | {"components": {"schemas": {"a": MEANT}}},
        ref("#/examples/0") | {"examples": [MEANT]},
        ref("#a") | defs(a=MEANT | {"$anchor": "a"}, b=DECOY | {"$id": "b.json", "$anchor": "a"}),
        ref("#a") | defs(a=MEANT | {"$anchor": "a"}, same=MEANT | {"$anchor": "a"}),
        ref("#a") | defs(const=MEANT | {"$anchor": "a"}),
        ref("#a") | defs(a=MEANT | {"$id": "#a"}),
        DRAFT7 | ref("#a") | defs(a=MEANT | {"$id": "#a"}, b=DECOY | {"$anchor": "a"}),
        DRAFT4 | ref("#a") | defs(a=MEANT | {"id": "#a"}),
        {"$id": "http://x.test/a/root"} | ref("../b/c#/items") | defs(a={"$id": "/b/c", "items": MEANT}),
        {"$id": "http://x.test/root#"} | ref("http://x.test/root#/items") | {"items": MEANT},
        {"$id": "in/root.json"} | ref("in/root.json#/items") | {"items": MEANT},
        ref("urn:x:a#b") | defs(a={"$id": "urn:x:a", "items": MEANT | {"$anchor": "b"}}),
        defs(a=DECOY, b={"$id": "urn:x:b"} | ref("#/definitions/a") | defs(a=MEANT)),
        DRAFT4 | defs(a=DECOY, b={"id": "b.json"} | ref("#/definitions/a") | defs(a=MEANT)),
        # `id` is no keyword after draft 4, and up to draft 7 nothing beside a $ref is.
        defs(a=MEANT, b={"id": "b.json"} | ref("#/definitions/a") | defs(a=DECOY)),
        DRAFT7 | defs(a=MEANT, b={"$id": "b.json", "$ref": "#/definitions/a"} | defs(a=DECOY)),
        DRAFT7 | {"$id": "http://x.test/r", "$ref": "http://x.test/r#/definitions/a"} | defs(a=MEANT),
        # These lead nowhere for a validator, and their meaning is plain.
        defs(a=MEANT, b={"$id": "b.json"} | ref("#/definitions/a")),
        defs(a=MEANT, b={"$id": "http://[junk"} | ref("#/definitions/a"), c={"$id": 7}),
        ref("a.json") | defs(a=MEANT | {"id": "a.json"}),
        ref("#a") | {"components": {"schemas": {"a": MEANT | {"$anchor": "a"}}}},
        ref("#a") | defs(a=MEANT | {"id": "#a"}) | {"x-unknown": DECOY | {"$anchor": "a"}},
        DRAFT7 | ref("a.json") | {"$defs": {"a": MEANT | {"$id": "a.json"}}},
        {"$id": "r"} | MEANT | defs(a={"$id": "r"} | ref("#")),
        {"properties": {"$id": {"type": "string"}, "a": ref("#/items")}, "items": MEANT},
        {"$dynamicRef": "#/items", "items": MEANT},
        {"$dynamicRef": "a#n"} | defs(a=MEANT | {"$id": "a", "$dynamicAnchor": "n"}),
        MEANT | {"$dynamicAnchor": "n"} | defs(a={"$id": "a", "$dynamicAnchor": "n", "not": {"$dynamicRef": "#n"}}),
        {"$dynamicAnchor": "n"} | defs(a=MEANT | {"$id": "a", "$anchor": "n", "not": {"$dynamicRef": "#n"}}),
        defs(a=MEANT | {"$id": "a", "$recursiveAnchor": True, "not": {"$recursiveRef": "#"}}),
        MEANT | {"$recursiveAnchor": True} | defs(a={"$id": "a", "$recursiveAnchor": True, "$recursiveRef": "#"}),
    ],
)
def test_a_reference_leads_where_its_author_meant(document):
    assert target(document).get("title") == "meant"


@pytest.mark.parametrize("keyword", ["const", "default", "examples", "enum", "example"])
@pytest.mark.parametrize(("name", "reference"), [({"$anchor": "a"}, "#a"), ({"$id": "#a"}, "#a"), ({"$id": "a"}, "a")])
def test_an_identifier_in_data_is_data(keyword, name, reference):
    data = {keyword: [DECOY | name] if keyword in ("examples", "enum") else DECOY | name}
    assert target(ref(reference) | defs(a=MEANT | name) | data)["title"] == "meant"
    with pytest.raises(FormatError):
        target(ref(reference) | data)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (ref("other.json#/items") | {"items": DECOY}, "is remote"),
        (ref("#/definitions/missing"), "points at no schema"),
        (ref("#/title") | DECOY, "points at no schema"),
        (ref("a#/items") | defs(a={"$id": "a"}) | {"items": DECOY}, "points at no schema"),
        (ref("#a") | defs(a=DECOY | {"$id": "a", "$anchor": "a"}), "points at no schema"),
        (ref("a") | defs(a=MEANT | {"$id": "a"}, b=DECOY | {"$id": "a"}), "several schemas"),
        (
            {"$dynamicRef": "a#n"} | defs(a={"$id": "a", "$dynamicAnchor": "n"}, b={"$id": "b", "$dynamicAnchor": "n"}),
            "depends on how it is reached",
        ),
        (ref(7), "must be a string"),
        (ref("#") | {"enum": [{"\ud800": 1}]}, "lone surrogate"),
        (ref("#") | {"const": json.loads("[" * 130 + "]" * 130)}, "levels deep"),
    ],
)
def test_a_reference_with_no_one_meaning_is_refused(document, words):
    with pytest.raises(FormatError, match=words):
        target(document)


def test_every_part_of_the_document_has_a_place():
    root = {"properties": {"a/~": {"anyOf": [{}, {}]}}}
    references = References(root)
    assert references.place(root) == "#"
    assert references.place(root["properties"]["a/~"]["anyOf"][1]) == "#/properties/a~1~0/anyOf/1"
    assert references.place({}) is None


@pytest.mark.parametrize(("declared", "draft"), [(DRAFT4, 4), (DRAFT7, 7), ({}, 2020), ({"$schema": "mine"}, 2020)])
def test_keywords_beside_a_reference_are_ignored_up_to_draft_7(declared, draft):
    root = declared | ref("#")
    references = References(root)
    assert references.draft(root["not"]) == draft
    assert references.ignores_siblings(root["not"]) == (draft <= 7)
    assert not references.ignores_siblings(root)
