"""Runs the real `tlparse --strict` on traces, and asserts on what it renders."""

import subprocess
import unittest

from harness import DEMO, CommandTest


class Traces(CommandTest):
    def rendered(self, *arguments, **options):
        self.run_program(*arguments, REFOLD_TRACE="trace", **options)
        (log,) = (self.folder / "trace").iterdir()
        subprocess.run(
            ["tlparse", log, "--strict", "--no-browser", "-o", self.folder / "site"],
            check=True,
            capture_output=True,
        )

    def page(self, pattern):
        return "".join(path.read_text() for path in (self.folder / "site").glob(pattern))

    def test_the_front_end(self):
        self.rendered("--trouble", program="example_front_end")
        for shown in ("[0/0]", "[0/1]", "[1/0_1]", "[!3/2/0]", "model.toy"):
            self.assertIn(shown, self.page("index.html"))
        self.assertIn("was 4, now 8", self.page("-_0_1_0/recompile_reasons*"))
        self.assertIn("input features differ", self.page("-_0_2_0/compilation_metrics*"))
        self.assertIn("too much memory", self.page("failures_and_restarts.html"))
        self.assertIn("toy.gate", self.page("-_0_0_0/graph_after_folding*"))
        self.assertIn("0.25", self.page("-_0_0_0/mismatches*"))
        self.assertIn("x", self.page("-_0_0_0/dynamo_guards*"))
        self.assertIn("backend_compile", self.page("chromium_events.json"))

    def test_the_command(self):
        self.rendered("analyze", DEMO)
        self.assertNotIn("invoke_subgraph", self.page("-_0_0_0/graph_before_folding*"))
        self.assertIn("invoke_subgraph", self.page("-_0_0_0/graph_after_folding*"))


if __name__ == "__main__":
    unittest.main()
