"""Before version 7, a saved program could ask more of the shapes than its graph does, such as that none broadcast."""

from __future__ import annotations

from ...aliases import Json

_RELATIONS = {"broadcast": "equal", "assumed": "at most"}


def is_one(requirement: Json) -> bool:
    return requirement["relation"] in _RELATIONS or not requirement.get("is_certain", True)


def migrated(requirement: Json) -> Json:
    fields = {key: value for key, value in requirement.items() if key != "is_certain"}
    return {**fields, "relation": _RELATIONS.get(fields["relation"], fields["relation"])}
