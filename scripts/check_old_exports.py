#!/usr/bin/env python3
"""Runs a conformance folder's check_models.py without comparing the offsets of old archives.

Up to version 2.8, PyTorch wrote 0 as every storage offset, which is not what real tensors have.
Usage: check_old_exports.py CONFORMANCE_FOLDER [ARGUMENT...]
"""

import importlib
import sys
from typing import Any

LAST_SCHEMA_WITHOUT_OFFSETS = 8


def main() -> int:
    sys.path.insert(0, sys.argv.pop(1))
    check: Any = importlib.import_module("check_models")
    differences = check.differences

    def without_old_offsets(program: dict[str, Any], values: dict[str, Any]) -> Any:
        if program["schema_version"]["minor"] <= LAST_SCHEMA_WITHOUT_OFFSETS:
            values = {name: value | {"offset": 0} for name, value in values.items()}
        return differences(program, values)

    check.differences = without_old_offsets
    return check.main()


if __name__ == "__main__":
    sys.exit(main())
