"""Give Arrow's values back as the JSON that they were made from.

Arrow has one type for all of a column's rows. So an object gains the other rows' keys as nulls, an integer becomes
a float beside one, and a date in a string becomes a timestamp.
"""

import json
from datetime import date, datetime, time
from typing import Any


def json_rows(batch: Any) -> list[dict[str, Any]]:
    """A null column stays, so that every row names all the columns."""
    nested = {field.name: field.type for field in batch.schema if _holds_objects(field.type)}
    return [row | {name: _as_json(row[name], kind) for name, kind in nested.items()} for row in batch.to_pylist()]


def _holds_objects(kind: Any) -> bool:
    import pyarrow

    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pyarrow.types.is_struct(kind) or _is_json(kind) or any(map(_holds_objects, inner))


def _is_json(kind: Any) -> bool:
    import pyarrow

    return isinstance(kind, pyarrow.BaseExtensionType) and kind.extension_name == "arrow.json"


def _as_json(value: Any, kind: Any) -> Any:
    import pyarrow

    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {each.name: _as_json(value[each.name], each.type) for each in kind if value[each.name] is not None}
    if pyarrow.types.is_map(kind):
        return {str(key): _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and kind.num_fields:
        return [_as_json(item, kind.value_type) for item in value]
    if isinstance(value, date):
        return (value.date() if isinstance(value, datetime) and value.time() == time() else value).isoformat()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
