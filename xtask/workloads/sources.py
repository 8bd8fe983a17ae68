"""One round per input line: parse, print, diff and serialise a standard-library module."""

import ast
import difflib
import inspect
import json
import sys
import textwrap
import zlib

SOURCE: str = inspect.getsource(textwrap) + inspect.getsource(json.decoder)
for _ in sys.stdin:
    tree = ast.parse(SOURCE)
    text = ast.unparse(tree)
    diff = list(difflib.unified_diff(SOURCE.splitlines(), text.splitlines()))
    kinds = [type(node).__name__ for node in ast.walk(tree)]
    blob = json.dumps({"diff": diff, "kinds": kinds, "dump": ast.dump(tree)}, indent=1)
    print(zlib.crc32(blob.encode()), len(json.loads(blob)["kinds"]), "\nROUND_END", flush=True)
