"""Only devices/system depends on the operating system."""

import ast
import re
from pathlib import Path

import pytest

import devices
import engine
import memory

#: Modules, names and texts that are not the same on every system.
PARTICULAR = re.compile(
    r"""(fcntl|resource|msvcrt|winreg|_winapi|pwd|grp|pty|termios|mmap|psutil)(\..*)?
    | sys\.(platform|getwindowsversion) | platform\.(system|release|uname|mac_ver|win32_ver)
    | os\.(name|uname|fork|register_at_fork|p(read|write)|sysconf|sched_\w+|get\w*[ug]id|O_\w+)
    | signal\.(SIG(?!INT|TERM|_)\w+|alarm|setitimer|strsignal) | time\.(clock_\w+|CLOCK_\w+)
    | ctypes\.(WinDLL|windll|wintypes|util|c_u?long) | tempfile\.NamedTemporaryFile
    | .*\.st_ctime(_ns)? | CDLL\(None\)
    | '/?(proc|sys|dev|tmp)/.* | '\S*\.(so(\.\d+)*|dll|dylib)' | '(pthread|sched)_\w+'
    """,
    re.VERBOSE,
)
#: `memory` lies below `devices`, and its locks must survive a fork when it is used alone.
EXCEPTIONS = {("memory/allocator.py", "os.register_at_fork")}


def mentions(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{each.name}" for each in names)
            case ast.Attribute(ast.Name(owner), name):
                yield f"{owner}.{name}"
            case ast.Attribute(_, name):
                yield f".{name}"
            case ast.Call(ast.Attribute(_, "CDLL"), [ast.Constant(None)]):
                yield "CDLL(None)"
            case ast.Constant(str(text)):
                yield repr(text)


def particulars(source):
    return set(filter(PARTICULAR.fullmatch, mentions(source)))


def test_nothing_else_asks_which_system_it_is_on():
    found = set()
    for package in engine, devices, memory:
        folder = Path(package.__file__).parent
        for path in folder.rglob("*.py"):
            name = path.relative_to(folder.parent).as_posix()
            if not name.startswith("devices/system/"):
                found |= {(name, each) for each in particulars(path.read_bytes())}
    assert found == EXCEPTIONS


@pytest.mark.parametrize(
    "source",
    [
        "import fcntl",
        "from sys import platform",
        "os.pread(0, 1, 2)",
        "ctypes.CDLL(None)",
        "open('/proc/cpuinfo')",
        "load('libcuda.so.1')",
        "path.stat().st_ctime_ns",
    ],
)
def test_a_dependence_is_noticed(source):
    assert particulars(source)
