"""Sends refold's channels to Python's `logging`, as the loggers `refold.<channel>`."""

import atexit
import functools
import logging
import os
import sys

from refold import _core

_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_CHANNEL = "hierarchical_compile"

_spec = os.environ.get("REFOLD_LOGS", "")
_follows_torch = False


def _emit(channel: str, level: int, message: str) -> None:
    logger = logging.getLogger(f"refold.{channel}" if channel else "refold")
    # The spec has already chosen what is shown, so the logger's level does not choose again.
    record = logger.makeRecord(logger.name, _LEVELS[level], "", 0, message, (), None)
    if logger.hasHandlers():
        logger.handle(record)
    else:
        print(f"[{logger.name}] {message}", file=sys.stderr)


@functools.cache
def _install_handler() -> None:
    if not os.environ.get("REFOLD_LOGS_OUT"):
        _core.set_log_handler(_emit)
        atexit.register(_core.set_log_handler, None)


def _torch_wants_channel() -> bool:
    if "torch" in sys.modules:
        from refold._torch import private

        if private.is_logged(_CHANNEL):
            return True
    return _CHANNEL in (name.strip(" +") for name in os.environ.get("TORCH_LOGS", "").split(","))


def _apply(spec: str, follows_torch: bool) -> None:
    global _spec, _follows_torch
    _core.set_logs(",".join(filter(None, [_CHANNEL if follows_torch else "", spec])))
    _spec, _follows_torch = spec, follows_torch


def connect() -> None:
    """Routes the channels to `logging`, and follows PyTorch's switch for ours."""
    _install_handler()
    if _torch_wants_channel() != _follows_torch:
        _apply(_spec, not _follows_torch)


def warn(message: str) -> None:
    """Shown whichever channels are on."""
    _emit("", _LEVELS.index(logging.WARNING), message)


def set_logs(spec: str = "", **channels: bool) -> None:
    """Sets the log spec: `set_logs("hierarchical_compile,+cache")` or `set_logs(guards=True)`."""
    _install_handler()
    named = (name if is_on else f"-{name}" for name, is_on in channels.items())
    _apply(",".join(filter(None, [spec, *named])), _torch_wants_channel())
