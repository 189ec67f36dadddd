"""`engine config`, `engine devices` and `engine cache`."""

import os
from pathlib import Path
from typing import Any

from devices import survey
from devices.system.cores import default_threads
from engine.cli.options import Settings
from engine.cli.terminal import show, show_json, show_table, size_text
from engine.config import resolve, resolve_with_origins
from engine.errors import ConfigError
from engine.runtime.compilation import pickling


def show_settings(settings: Settings, as_json: bool) -> None:
    given = settings.keywords()
    file = given.pop("config")
    del given["constants"]
    config, origins = resolve_with_origins(file, given, "the command line")
    config.check_allocators()
    values = pickling.of_config(config)
    if as_json:
        return show_json({key: {"value": v, "from": origins[key]} for key, v in values.items()})
    texts = {key: _text(key, value) for key, value in values.items()}
    if config.device == "auto":
        texts["device"] = f"auto ({survey()[0][0].name})"
    if config.threads is None:
        texts["threads"] = f"auto ({default_threads()})"
    rows = [(key, text, origins[key]) for key, text in texts.items() if key != "devices"]
    for name, table in values["devices"]:
        own = {f"devices.{name}.{key}": _text(key, v) for key, v in table.items() if v is not None}
        rows += [(key, text, origins[key]) for key, text in own.items()]
    show_table(("setting", "value", "from"), rows)


def _text(key: str, value: Any) -> str:
    if key.endswith("_limit") and value is not None:
        return size_text(value)
    if key in ("placement", "max_shapes"):
        pairs = ((name, v if isinstance(v, str) else "x".join(map(str, v))) for name, v in value)
        return ", ".join(map("=".join, pairs)) or "none"
    if key == "overflow":
        return "not set" if value is None else ", ".join(value) or "none"
    return value if isinstance(value, str) else str(value).lower()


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
    cache = config.disk_cache()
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
        if used:
            show(f"{size_text(used)} is in use, and was left.")
    else:
        show(f"{cache.directory}: {size_text(used)} of {size_text(cache.limit)}")
