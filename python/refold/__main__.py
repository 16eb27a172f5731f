"""The `refold` command."""

import os
import signal
import sys

from refold import _core


def main() -> None:
    # Python would act on an interrupt only after the whole command.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.run_command([b"refold", *map(os.fsencode, sys.argv[1:])]))


if __name__ == "__main__":
    main()
