"""Images and other files, as values that can be stored and shown to a model."""

import mimetypes
from base64 import b64decode, b64encode
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import Struct
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema


class File(Struct, frozen=True, omit_defaults=True):
    """A file's content. It may stand alone or inside any other value, and an agent receives it as an attachment."""

    data: bytes
    media_type: str
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"File takes bytes, not {type(self.data).__name__}; to read a path, use File.read(path)")
        if not isinstance(self.media_type, str) or "/" not in self.media_type:
            raise ValueError(f"File takes a media type such as 'image/png', not {self.media_type!r}")

    @classmethod
    def read(cls, path: str | PathLike[str], *, media_type: str | None = None) -> "File":
        """Load a file.

        Args:
            path: Where it is.
            media_type: Such as `"image/png"`. By default the suffix of `path` decides.

        Raises:
            OSError: It cannot be read.
            ValueError: No media type was given, and the suffix is not a known one.
        """
        source = Path(path)
        media_type = media_type or mimetypes.guess_type(source.name)[0]
        if media_type is None:
            raise ValueError(f"the name {source.name!r} does not tell its media type; pass media_type=")
        return cls(source.read_bytes(), media_type, source.name)

    def __repr__(self) -> str:
        return f"File({self.name!r}, {self.media_type}, {len(self.data):,} bytes)"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> core_schema.CoreSchema:
        text = core_schema.str_schema()
        encoded = core_schema.str_schema(metadata={"pydantic_js_updates": {"contentEncoding": "base64"}})
        fields = {
            "data": core_schema.typed_dict_field(encoded),
            "media_type": core_schema.typed_dict_field(text),
            "name": core_schema.typed_dict_field(text, required=False),
        }
        return core_schema.no_info_wrap_validator_function(
            _validate,
            core_schema.typed_dict_schema(fields),
            serialization=core_schema.plain_serializer_function_ser_schema(_serialize, info_arg=True, when_used="json"),
        )


class Attachments:
    """As a serialization context, it collects each `File` and leaves a short mention in its place."""

    def __init__(self) -> None:
        self.files: list[File] = []

    def mention(self, file: File) -> str:
        self.files.append(file)
        return f"[attachment {len(self.files)}: {file.name or file.media_type}]"


def _validate(value: object, read_fields: core_schema.ValidatorFunctionWrapHandler) -> File:
    if isinstance(value, File):
        return value
    fields = read_fields(value)
    return File(b64decode(fields["data"], validate=True), fields["media_type"], fields.get("name", ""))


def _serialize(file: object, info: "core_schema.SerializationInfo[Any]") -> object:
    if not isinstance(file, File):  # In a union, Pydantic offers each value to every member.
        raise PydanticSerializationUnexpectedValue("expected a File")
    if isinstance(info.context, Attachments):
        return info.context.mention(file)
    return {"data": b64encode(file.data).decode(), "media_type": file.media_type, "name": file.name}
