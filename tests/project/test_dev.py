"""`./dev` asks on a terminal before it uses sudo. The programs that it would run are stand-ins."""

import os
import pty
import subprocess
import tempfile
import unittest
from pathlib import Path

DEV = Path(__file__).resolve().parents[2] / "dev"
RELEASE = Path("/etc/os-release")
STAND_INS = {"id": "echo 1000", "dpkg-query": "exit 1", "sudo": 'echo "ran sudo $*" >&2; exit 9'}


@unittest.skipUnless(RELEASE.exists() and "ID=debian\n" in RELEASE.read_text(), "not on Debian")
class Sudo(unittest.TestCase):
    def demo(self, answer):
        with tempfile.TemporaryDirectory() as folder:
            for name, script in STAND_INS.items():
                Path(folder, name).write_text(f"#!/bin/sh\n{script}\n")
                Path(folder, name).chmod(0o755)
            keyboard, terminal = pty.openpty()
            self.addCleanup(os.close, keyboard)
            self.addCleanup(os.close, terminal)
            os.write(keyboard, answer)
            environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
            return subprocess.run(
                [DEV, "demo"], stdin=terminal, env=environment, capture_output=True, text=True
            )

    def test_yes_installs(self):
        self.assertIn("ran sudo apt-get update", self.demo(b"y\n").stderr)

    def test_anything_else_says_what_to_do(self):
        for answer in (b"\n", b"n\n", b"\4"):
            done = self.demo(answer)
            self.assertEqual(done.returncode, 2)
            self.assertNotIn("ran sudo", done.stderr)
            self.assertIn("./dev conda demo", done.stderr)
