"""Reads request bodies as they arrive. FastAPI's own forms would first copy every file to a temporary one."""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import HTTPException, Request
from pydantic import ByteSize
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header


def limited(request: Request, limit: ByteSize) -> AsyncIterator[bytes]:
    """The body. One that declares itself too large is refused at once, and any other when it turns out to be."""
    too_large = HTTPException(
        413, f"The upload is over the limit of {limit.human_readable()} (OPBLAME_MAX_UPLOAD_BYTES)."
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def chunks() -> AsyncIterator[bytes]:
        size = 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            yield chunk

    return chunks()


@dataclass(frozen=True)
class Part:
    name: str
    filename: str | None


class Multipart:
    """Iterate for the parts, and read each to its end with `content` before asking for the next."""

    def __init__(self, content_type: str, body: AsyncIterator[bytes]) -> None:
        kind, parameters = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise HTTPException(415, "Send multipart/form-data, as `curl -F model=@model.onnx` does.")
        self._body = body
        self._events: deque[Part | bytes | None] = deque()  # None ends a part, and a second None the body.
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        try:
            self._parser = MultipartParser(
                parameters[b"boundary"],
                {
                    "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": lambda data, start, end: self._events.append(data[start:end]),
                    "on_part_end": lambda: self._events.append(None),
                    "on_end": lambda: self._events.append(None),
                },
            )
        except FormParserError as error:
            raise _malformed(error) from None

    async def __aiter__(self) -> AsyncIterator[Part]:
        while isinstance(event := await self._next(), Part):
            yield event

    async def content(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next(), bytes):
            yield event

    async def _next(self) -> Part | bytes | None:
        while not self._events:
            chunk = await anext(self._body, None)
            if chunk is None:
                raise _malformed("it ends before its last boundary")
            try:
                self._parser.write(chunk)
            except (FormParserError, UnicodeDecodeError) as error:
                raise _malformed(error) from None
        return self._events.popleft()

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        filename = parameters.get(b"filename")
        self._events.append(
            Part(parameters.get(b"name", b"").decode(), None if filename is None else filename.decode())
        )


def _malformed(cause: object) -> HTTPException:
    return HTTPException(400, f"The multipart body can't be read: {cause}.")
