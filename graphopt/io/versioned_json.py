"""The one reader of the JSON files that graphopt saves: controllers, proxies and checkpoints."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import ModelError
from .atomic import parse_json, read_limited

_NUMBERED_FORMAT = re.compile(r"(?P<name>graphopt-[a-z]+)-(?P<version>[0-9]{1,9})")


class VersionedFile(BaseModel):
    """The content of a file in one version of its format."""

    model_config = ConfigDict(defer_build=True)

    def is_intact(self) -> bool:
        """Return whether the values match their checksum. A format that has one overrides this."""
        return True

    def upgraded(self) -> VersionedFile:
        """Return the same content in a later version. Every version but the newest overrides this."""
        raise NotImplementedError


@dataclass(frozen=True)
class JsonFormat[Newest: VersionedFile]:
    """A kind of file, with all its versions.

    A file states its kind as `"format": "graphopt-KIND"`, and its version as `"format_version"` or else
    at the end of the format, as in `"graphopt-checkpoint-1"`.
    """

    kind: str
    #: The version that graphopt writes, and the schema of it.
    version: int
    schema: type[Newest]
    _: KW_ONLY
    most_bytes: int
    most_values: int
    #: The command that makes such a file, for someone who gave another kind.
    made_by: str
    #: The schema of each earlier version.
    older: Mapping[int, type[VersionedFile]] = field(default_factory=dict)
    #: For a format whose checksum covers its bytes: the JSON without that checksum, or None if it is wrong.
    unseal: Callable[[bytes], bytes | None] = lambda content: content

    def read(self, path: Path) -> Newest:
        """Return a file's content in the newest version, or raise a `ModelError` that says what is wrong."""
        content = self.unseal(read_limited(path, self.most_bytes))
        if content is None:
            raise ModelError(f"{path} is damaged, or is not a {self.kind}: its checksum does not match")
        values = parse_json(content, path, self.most_values)
        try:
            file = self._schema_for(values, path).model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the top level"
            raise ModelError(f"{path} is not a valid {self.kind}. At {place}: {first['msg']}") from None
        if not file.is_intact():
            raise ModelError(f"{path} was edited or damaged after it was saved: its checksum does not match")
        while not isinstance(file, self.schema):
            file = file.upgraded()
        return file

    def _schema_for(self, values: Any, path: Path) -> type[VersionedFile]:
        """Return the schema for the version that a file states, if the file is of this kind."""
        if not isinstance(values, dict):
            raise ModelError(f"{path} is not a valid {self.kind}: it holds no JSON object")
        name, version = values.get("format"), values.get("format_version")
        if isinstance(name, str) and (numbered := _NUMBERED_FORMAT.fullmatch(name)):
            name, version = numbered["name"], int(numbered["version"])
        if name != f"graphopt-{self.kind}":
            stated = "it states no format" if name is None else f"its format is {reprlib.repr(name)}"
            raise ModelError(f"{path} is not a {self.kind}: {stated}. `{self.made_by}` makes one")
        if not isinstance(version, int):
            raise ModelError(f"{path} is not a valid {self.kind}: its format_version is not a whole number")
        if version > self.version:
            raise ModelError(
                f"{path} has the format version {version}, which needs a newer graphopt than this one"
            )
        schemas: dict[int, type[VersionedFile]] = {**self.older, self.version: self.schema}
        if version not in schemas:
            raise ModelError(f"{path} has the format version {version}, which no {self.kind} has")
        return schemas[version]
