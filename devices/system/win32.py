"""The functions of Windows that Python does not wrap. On other systems this module is empty."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import os
    from ctypes import c_int64, c_size_t, c_uint32, c_void_p, c_wchar_p
    from typing import Any

    # Our own instance, so that these signatures do not change those of other libraries.
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)

    def _function(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(_kernel, name)
        function.restype, function.argtypes = result, arguments
        return function

    _BOOL, _DWORD, _HANDLE = ctypes.c_int, c_uint32, ctypes.c_ssize_t
    _create = _function(
        "CreateFileW", _HANDLE, c_wchar_p, _DWORD, _DWORD, c_void_p, _DWORD, _DWORD, _HANDLE
    )
    _read = _function("ReadFile", _BOOL, _HANDLE, c_void_p, _DWORD, c_void_p, c_void_p)
    _lock = _function("LockFileEx", _BOOL, _HANDLE, *[_DWORD] * 4, c_void_p)
    _unlock = _function("UnlockFileEx", _BOOL, _HANDLE, *[_DWORD] * 3, c_void_p)
    _allocate = _function("VirtualAlloc", c_void_p, c_void_p, c_size_t, _DWORD, _DWORD)
    _unpin = _function("VirtualUnlock", _BOOL, c_void_p, c_size_t)

    _GENERIC_READ, _GENERIC_WRITE = 1 << 31, 1 << 30
    _SHARE_READ_WRITE_DELETE = 7
    _CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
    _FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
    _ERROR_LOCK_VIOLATION, _ERROR_HANDLE_EOF = 33, 38
    _MEM_RESET, _PAGE_READWRITE = 0x80000, 4
    #: A lock keeps even readers from its bytes, so it is on one that no file reaches.
    _LOCKED_BYTE = 1 << 62
    _MOST_READ = 1 << 30

    def _at(offset: int) -> Any:
        """An OVERLAPPED, which is how a call is given a position in a file."""
        return (c_int64 * 4)(0, 0, offset, 0)

    def open_descriptor(path: str | os.PathLike[str], flags: int) -> int:
        """As `os.open`, whose files could be neither renamed nor deleted until closed."""
        if "\0" in (name := os.fspath(path)):
            raise ValueError("embedded null byte")
        access = _GENERIC_READ | (_GENERIC_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0)
        making = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
        mode = making if flags & os.O_CREAT else _OPEN_EXISTING
        handle = _create(name, access, _SHARE_READ_WRITE_DELETE, None, mode, 0, 0)
        if handle == -1:
            number = ctypes.WinError(ctypes.get_last_error()).errno or 0
            raise OSError(number, os.strerror(number), name)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def read_at(descriptor: int, length: int, offset: int) -> bytes:
        handle, count, pieces = msvcrt.get_osfhandle(descriptor), _DWORD(), []
        while length > 0:
            piece = ctypes.create_string_buffer(min(length, _MOST_READ))
            if not _read(handle, piece, len(piece), ctypes.byref(count), _at(offset)):
                if ctypes.get_last_error() != _ERROR_HANDLE_EOF:
                    raise ctypes.WinError(ctypes.get_last_error())
                break
            pieces.append(ctypes.string_at(piece, count.value))
            if count.value < len(piece):
                break
            length, offset = length - count.value, offset + count.value
        return b"".join(pieces)

    def lock(descriptor: int, wait: bool) -> None:
        flags = _EXCLUSIVE | (0 if wait else _FAIL_IMMEDIATELY)
        if not _lock(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, _at(_LOCKED_BYTE)):
            if ctypes.get_last_error() == _ERROR_LOCK_VIOLATION:
                raise BlockingIOError("the file is locked")
            raise ctypes.WinError(ctypes.get_last_error())

    def unlock(descriptor: int) -> None:
        _unlock(msvcrt.get_osfhandle(descriptor), 0, 1, 0, _at(_LOCKED_BYTE))

    def forget_pages(address: int, nbytes: int) -> None:
        """Their contents need never go to the paging file."""
        _allocate(address, nbytes, _MEM_RESET, _PAGE_READWRITE)

    def evict_pages(address: int, nbytes: int) -> None:
        """Unlocking pages that were not locked takes them out of the working set."""
        _unpin(address, nbytes)
