"""An upper bound on the pages of a PDF, which is what providers bill it by."""

import re
import zlib

MAX_INFLATED_BYTES = 32 * 2**20
_PAGE = re.compile(rb"/Type\s*/Page(?![A-Za-z])")
_COUNT = re.compile(rb"/Count\s+(\d{1,9})")
_OBJECT_STREAM = re.compile(rb"/Type\s*/ObjStm")
_STREAM_START = re.compile(rb"stream\r?\n")
_LEAST_PAGE_BYTES = 100


def most_pages(data: bytes) -> int | None:
    """At least the number of pages, or `None` if they are hidden, as by encryption.

    A page is an object, either in the open or inside a compressed object stream. The page tree may list one object
    many times, so its `/Count` is read too.
    """
    sections, position, room = [data], 0, MAX_INFLATED_BYTES
    while found := _OBJECT_STREAM.search(data, position):
        start = _STREAM_START.search(data, found.end())
        if start is None or (position := data.find(b"endstream", start.end())) < 0:
            return None
        section = data[start.end() : position]
        inflater = zlib.decompressobj()
        try:
            sections.append(inflater.decompress(section, room + 1))
        except zlib.error:
            return None
        room -= len(sections[-1])
        if room < 0 or not inflater.eof:
            return None
    objects = sum(len(_PAGE.findall(section)) for section in sections)
    listed = max((int(n[1]) for section in sections for n in _COUNT.finditer(section) if _counts_pages(n)), default=0)
    return max(objects, listed) or len(data) // _LEAST_PAGE_BYTES + 1


def _counts_pages(count: re.Match[bytes]) -> bool:
    """Bookmarks have a `/Count` too, beside their `/First`."""
    return b"/First" not in count.string[max(count.start() - 256, 0) : count.end() + 256]
