"""Runs the code blocks of one Markdown page, in order, in the current folder.

`python` blocks share a namespace and may use `await`; a `text` block right after one is what it must print.
A block with `title="name"` is written to that file. In a `console` block, each `$` command must succeed,
or exit with the code that a trailing `# exits N` names.
"""

import ast
import asyncio
import inspect
import io
import os
import re
import subprocess
import sys
import types
from contextlib import redirect_stdout
from pathlib import Path

BLOCK = re.compile(r"^```(?P<language>\w*)(?: title=\"(?P<title>[^\"]+)\")?\n(?P<body>.*?)^```$", re.M | re.S)


async def run_page(page):
    text = page.read_text()
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path.insert(0, os.getcwd())
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed, printed_until = None, 0
    for block in BLOCK.finditer(text):
        line, body = text.count("\n", 0, block.start()) + 1, block["body"]
        if block["title"]:
            Path(block["title"]).parent.mkdir(parents=True, exist_ok=True)
            Path(block["title"]).write_text(body)
        elif block["language"] == "python":
            printed, printed_until = await run_python("\n" * line + body, page, vars(module)), block.end()
        elif block["language"] == "console":
            run_commands(body, f"{page.name}:{line}")
        elif block["language"] == "text" and printed is not None and not text[printed_until : block.start()].strip():
            assert printed.strip() == body.strip(), f"{page.name}:{line} printed:\n{printed}"


async def run_python(source, page, namespace):
    code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    with redirect_stdout(io.StringIO()) as output:
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, namespace)
        else:  # Off the loop, as in a script, so that `execute_sync` and `asyncio.run` work.
            await asyncio.to_thread(exec, code, namespace)
    return output.getvalue()


def run_commands(body, where):
    for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", body, re.M):
        if folder := re.fullmatch(r"cd (\S+)", command):
            os.chdir(folder[1])
            continue
        wanted = re.search(r"# exits (\d+)", command)
        done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        is_as_wanted = done.returncode == (int(wanted[1]) if wanted else 0)
        assert is_as_wanted, f"{where}: {command}\nexit {done.returncode}\n{done.stdout}{done.stderr}"


if __name__ == "__main__":
    asyncio.run(run_page(Path(sys.argv[1])))
