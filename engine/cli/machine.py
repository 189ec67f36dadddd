"""`engine devices` and `engine cache`."""

import os
from pathlib import Path

from devices import survey
from devices.cache import DiskCache
from engine.cli.terminal import show, show_json, show_table, size_text
from engine.config import resolve
from engine.errors import ConfigError


def list_devices(as_json: bool) -> None:
    usable, reasons = survey()
    if as_json:
        found = [{"name": device.name, "description": device.description} for device in usable]
        return show_json({"auto": usable[0].name, "usable": found, "unusable": reasons})
    rows = [(d.name, "yes (auto)" if d is usable[0] else "yes", d.description) for d in usable]
    rows += [(kind, "no", reason) for kind, reason in reasons.items()]
    show_table(("device", "usable", "detail"), rows)


def manage_cache(clear: bool, config_file: Path | None, as_json: bool) -> None:
    config = resolve(config_file)
    cache = DiskCache(config.cache_dir, config.cache_limit)
    before = cache.usage()
    if clear:
        cache.clear()
    used = cache.usage()
    if clear and used and not os.access(cache.directory, os.W_OK):
        raise ConfigError(f"cannot clear {cache.directory}: it is read-only")
    if as_json:
        report = {"directory": str(cache.directory), "bytes": used, "limit": cache.limit}
        show_json(report | ({"removed_bytes": before - used} if clear else {}))
    elif clear:
        show(f"Removed {size_text(before - used)} from {cache.directory}")
    else:
        show(f"{cache.directory}: {size_text(used)} of {size_text(cache.limit)}")
