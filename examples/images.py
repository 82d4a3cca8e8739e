"""Branches answer with images, and an agent after the join receives them all as attachments."""

import struct
import zlib

from quoral import Agent, App, File, Workflow, action, start
from quoral.testing import ScriptedModel


def chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@action
def swatch(colour: str) -> File:
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes.fromhex(colour) * 32) * 32))
    return File(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""), "image/png", f"{colour}.png")


choose = Agent("choose", input=list[File], instructions="Name the swatch that suits a warning sign best.")

palette = Workflow("palette", start(list[str]).for_each(swatch, max_items=8).join().to(choose).finish(str))

script = ScriptedModel({choose: lambda request: f"{request.files[1].name}, of {len(request.files)} swatches"})
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    print(App(**app_options).execute_sync(palette, ["2060c0", "ffb000", "808080"]).output)
