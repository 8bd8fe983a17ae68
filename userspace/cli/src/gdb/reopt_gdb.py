"""Teaches gdb the frames in reopt's code cache, in a live process or a core.

Use it through `reopt gdb`, or `source` this file and run `reopt-cache`.

The cache describes itself. An arena's header points to a directory of fragments, and each fragment has an .eh_frame
and a table of the original addresses that its code stands for. This script copies each .eh_frame into a small ELF file,
with a symbol for each entry, and has gdb load that. It only reads the process.
"""

from __future__ import annotations

import bisect
import functools
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gdb
from gdb.FrameDecorator import FrameDecorator

MAGIC = b"reopt code cache"
# They differ only after the fields that are read here.
VERSIONS = (1, 2)
HEADER = struct.Struct("<16sQQ")
# Start, end, search table, start and end of the spans, role, unused, and a byte for ready under the spans' shift.
ENTRY = struct.Struct("<8Q")
MOST_ENTRIES = 16384
SPAN = struct.Struct("<IQ")
SPAN_COPIED = 0
# Optimized and retired fragments have a span for all their code, and the others only for their return points.
FULLY_MAPPED = (1, 2)
# A crashed process can hold anything, so no length that it gives is believed beyond this.
MOST_BYTES = 256 << 20


def read(start: int, end: int) -> bytes:
    if not 0 <= end - start <= MOST_BYTES:
        raise ValueError(f"a table at {start:#x} is damaged")
    return bytes(gdb.selected_inferior().read_memory(start, end - start)) if end > start else b""


def mapping_starts() -> set[int]:
    """A core lists only its files as mappings, but has a section for each other one."""
    starts: set[int] = set()
    for command, pattern in (("info proc mappings", r"^\s*(0x\w+)\s+0x"), ("info files", r"(0x\w+) - 0x\w+ is load")):
        try:
            listing = gdb.execute(command, to_string=True) or ""
        except gdb.error:
            continue
        starts.update(int(start, 16) for start in re.findall(pattern, listing, re.MULTILINE))
    return starts


def find_directory() -> int | None:
    for start in sorted(mapping_starts()):
        try:
            magic, version, directory = HEADER.unpack(read(start, start + HEADER.size))
        except (gdb.error, OverflowError):
            continue
        if magic == MAGIC and version not in VERSIONS:
            raise gdb.GdbError(f"reopt: the cache has format version {version}, which needs a newer reopt")
        if magic == MAGIC and directory:
            return int(directory)
    return None


@functools.cache
def function_name(address: int) -> str:
    """The symbol of the original code, or else its file."""
    answer = gdb.execute(f"info symbol {address:#x}", to_string=True) or ""
    found = re.match(r"(.+?)(?: \+ \d+)? in section ", answer)
    if found:
        return found[1]
    return "copy of " + Path(gdb.solib_name(address) or gdb.selected_inferior().progspace.filename or "code").name


class Section(NamedTuple):
    name: bytes
    kind: int
    flags: int
    address: int
    size: int
    content: bytes = b""
    link: int = 0
    info: int = 0
    entry_size: int = 0


def elf_file(sections: list[Section]) -> bytes:
    """An x86-64 executable with nothing but these sections, which are numbered from 1."""
    names = b"\0" + b"".join(section.name + b"\0" for section in sections) + b".shstrtab\0"
    sections = [*sections, Section(b".shstrtab", 3, 0, 0, len(names), names)]
    body, table = b"", bytes(64)
    for section in sections:
        name, offset = names.index(b"\0" + section.name + b"\0") + 1, 64 + len(body)
        place = (name, section.kind, section.flags, section.address, offset, section.size)
        table += struct.pack("<IIQQQQIIQQ", *place, section.link, section.info, 1, section.entry_size)
        body += section.content + bytes(-len(section.content) % 8)
    fields = (2, 62, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, len(sections) + 1, len(sections))
    return struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", *fields) + body + table


def shifted(word: int, shift: int) -> int:
    """A span's word, with its original address moved."""
    kind, original = divmod(word, 1 << 56)
    return (kind << 56) + (original + shift) % (1 << 56) if original else word


class Fragment:
    def __init__(self, entry: tuple[int, ...]) -> None:
        self.start, self.end, self.search_table, spans_start, spans_end, role = entry[:6]
        self.is_fully_mapped = role in FULLY_MAPPED
        spans = SPAN.iter_unpack(read(spans_start, spans_end))
        self.spans: list[tuple[int, int]] = [(offset, shifted(word, entry[7] & ~0xFF)) for offset, word in spans]
        self.offsets = [offset for offset, _ in self.spans]

    def original(self, address: int) -> int | None:
        """The address that one in this fragment stands for."""
        index = bisect.bisect_right(self.offsets, address - self.start) - 1
        if index < 0:
            return None
        offset, word = self.spans[index]
        kind, original = divmod(word, 1 << 56)
        if kind == SPAN_COPIED:
            return original + address - self.start - offset
        return original if self.is_fully_mapped or offset == address - self.start else None

    def name(self, start: int, end: int) -> str:
        """Of the code that one unwind entry covers, which all stands for one function."""
        if self.is_fully_mapped:
            original = self.original(start)
        else:
            index = bisect.bisect_right(self.offsets, start - self.start)
            has_call = index < len(self.offsets) and self.start + self.offsets[index] <= end
            original = self.spans[index][1] % (1 << 56) - 1 if has_call else None
        return f"{function_name(original) if original else 'counting and support code'} [reopt]"

    def symbol_file(self) -> bytes:
        relative, count = struct.unpack("<4xiI", read(self.search_table, self.search_table + 12))
        rows = struct.iter_unpack("<ii", read(self.search_table + 12, self.search_table + 12 + 8 * count))
        starts = [self.search_table + start for start, _ in rows]
        frames_at = self.search_table + 4 + relative
        frames, length = read(frames_at, self.search_table), 0
        while size := struct.unpack_from("<I", frames, length)[0]:
            length += 4 + size
        symbols, names = bytearray(24), bytearray(1)
        for start, end in zip(starts, [*starts[1:], self.end], strict=False):
            symbols += struct.pack("<IBBHQQ", len(names), 0x12, 0, 1, start, end - start)
            names += self.name(start, end).encode() + b"\0"
        return elf_file(
            [
                Section(b".text", 8, 6, self.start, self.end - self.start),
                Section(b".eh_frame", 1, 2, frames_at, length + 4, frames[: length + 4]),
                Section(b".symtab", 2, 0, 0, len(symbols), bytes(symbols), link=4, info=1, entry_size=24),
                Section(b".strtab", 3, 0, 0, len(names), bytes(names)),
            ]
        )


def entries(directory: int) -> Iterator[tuple[int, ...]]:
    for at in range(directory, directory + MOST_ENTRIES * ENTRY.size, ENTRY.size):
        entry = ENTRY.unpack(read(at, at + ENTRY.size))
        if not entry[7]:
            return
        if entry[2]:
            yield entry


class CopiedFrame(FrameDecorator):
    """A frame in the cache, with the source line of its original."""

    def __init__(self, frame: FrameDecorator, source: gdb.Symtab_and_line) -> None:
        super().__init__(frame)
        self.source = source

    def filename(self) -> str:
        return self.source.symtab.filename

    def line(self) -> int:
        return self.source.line


class SourceLines:
    """A frame filter, in gdb's terms."""

    def __init__(self, fragments: list[Fragment]) -> None:
        self.name, self.priority, self.enabled = "reopt", 100, True
        self.fragments = fragments

    def decorate(self, decorator: FrameDecorator) -> FrameDecorator:
        frame = decorator.inferior_frame()
        newer = frame.newer()
        # A caller's address is that after its call, which may belong to the next line.
        back = int(newer is not None and newer.type() != gdb.SIGTRAMP_FRAME)
        for fragment in self.fragments:
            if fragment.start <= frame.pc() - back < fragment.end:
                if fragment.is_fully_mapped:
                    original = fragment.original(frame.pc() - back)
                else:
                    original = (fragment.original(frame.pc()) or 0) - 1 if back else None
                if original and original > 0 and (source := gdb.find_pc_line(original)).symtab:
                    return CopiedFrame(decorator, source)
        return decorator

    def filter(self, iterator: Iterator[Any]) -> Iterator[FrameDecorator]:
        return map(self.decorate, iterator)


class LoadCache(gdb.Command):
    """Load names and unwind tables for reopt's code cache.

    Run it again after the process has run on under reopt."""

    def __init__(self) -> None:
        super().__init__("reopt-cache", gdb.COMMAND_FILES)
        self.folder = tempfile.TemporaryDirectory(prefix="reopt-gdb-")
        self.loaded: list[Path] = []
        self.written = 0

    def invoke(self, argument: str, from_tty: bool) -> None:
        while self.loaded:
            gdb.execute(f'remove-symbol-file "{self.loaded.pop()}"', to_string=True)
        function_name.cache_clear()
        directory = find_directory()
        if directory is None:
            gdb.write("reopt: found no code cache\n")
            return
        fragments, files = [], []
        for entry in entries(directory):
            try:
                fragment = Fragment(entry)
                files.append(fragment.symbol_file())
                fragments.append(fragment)
            except (gdb.error, ValueError, OverflowError, struct.error) as error:
                gdb.write(f"reopt: leaving out the code at {entry[0]:#x}: {error}\n")
        for content in files:
            self.written += 1
            path = Path(self.folder.name) / f"cache-{self.written}"
            path.write_bytes(content)
            gdb.execute(f'add-symbol-file "{path}"', to_string=True)
            self.loaded.append(path)
        gdb.selected_inferior().progspace.frame_filters["reopt"] = SourceLines(fragments)
        gdb.write(f"reopt: loaded {len(fragments)} fragments of the code cache\n")


LoadCache()
