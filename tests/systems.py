"""What tests need of the operating system, in one form for all: faults, signals and memory."""

import ctypes
import errno
import io
import mmap
import os
import signal
import subprocess
import sys
from pathlib import Path

WINDOWS = sys.platform == "win32"
#: The exit status of a process that called `die`.
KILLED = signal.SIGTERM if WINDOWS else -signal.SIGKILL
#: For Popen, so that `press_ctrl_c` reaches that process and no other.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}

_PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True) and kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def die(*_):
    """Ends this process at once, with no cleaning up."""
    os.kill(os.getpid(), abs(KILLED))


def heed_ctrl_c():
    """A background job starts with Ctrl-C ignored, and would pass that on to what it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if WINDOWS:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)


def press_ctrl_c(process):
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def fill_the_disk(most):
    """From now on no file of the cache grows beyond `most` bytes. Windows has no such limit."""
    if not WINDOWS:
        import resource

        return resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    from devices import cache

    class Cramped(io.FileIO):
        def write(self, data):
            if self.tell() + memoryview(data).nbytes > most:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    def cramped(path, create=cache.create_partial):
        with create(path) as file:
            return io.BufferedWriter(Cramped(os.dup(file.fileno()), "w"))

    cache.create_partial = cramped


def forbid_new_files():
    """In the current folder. On Windows that takes an access list, so the refusal is imitated."""
    if not WINDOWS:
        os.chmod(".", 0o555)
        return os.setuid(65534) if os.getuid() == 0 else None
    from devices.system import win32

    def refusing(path, flags, open=win32.open_descriptor):
        if flags & os.O_CREAT:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return open(path, flags)

    win32.open_descriptor = refusing


def limit_memory(most):
    """Only Linux enforces it."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def forbid_page(address):
    page, size = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if WINDOWS:
        no_access, old = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(page, size, no_access, ctypes.byref(old))
    else:
        assert ctypes.CDLL(None).mprotect(page, size, 0) == 0


def resident_bytes():
    import psutil

    return psutil.Process().memory_info().rss


def mapped_files():
    """The first address, the end and the name of each file that this process has mapped."""
    if not WINDOWS:
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, *_, path = line.split(maxsplit=5)
            yield *(int(address, 16) for address in span.split("-")), path
        return
    kernel, region, start = ctypes.windll.kernel32, (ctypes.c_uint64 * 6)(), 0
    name, process = ctypes.create_unicode_buffer(4096), ctypes.c_void_p(-1)
    while kernel.VirtualQuery(at := ctypes.c_void_p(start), region, ctypes.c_size_t(48)):
        end = region[0] + region[3]
        if kernel.K32GetMappedFileNameW(process, at, name, len(name)):
            yield start, end, name.value
        start = end


def is_within(path, mapped_name):
    """Windows names a mapped file's volume in place of its drive."""
    return os.path.splitdrive(path)[1] in mapped_name
