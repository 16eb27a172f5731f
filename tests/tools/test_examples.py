"""The examples and the benchmark program, as their users run them."""

import json
import re

from harness import DEMO, ROOT, CommandTest


class Examples(CommandTest):
    def test_the_front_end_compiles_twice_and_then_once(self):
        job = {"REFOLD_JOB_ID": "job", "REFOLD_PROFILE_DIR": str(self.folder)}
        first, second = (self.run_program(program="example_front_end", **job) for _ in range(2))
        self.assertEqual([run.stdout.count("compiled [") for run in (first, second)], [2, 1])
        self.assertIn("0.5 (mul in layers.0 at model.toy:4) against 0.25", first.stderr)
        self.assertIn("[0/1] recompiling model", first.stderr)
        # The channel was switched off before the second compile.
        self.assertEqual(
            [f"[0/{n}] layer: installed" in first.stderr for n in (0, 1)], [True, False]
        )

    def test_the_tutorial_is_one_program_and_prints_what_its_page_shows(self):
        page = (ROOT / "docs/front-end.md").read_text()
        code, shown = (
            "\n".join(re.findall(rf"^```{kind}\n(.*?)^```", page, re.M | re.S))
            for kind in ("cpp", "text")
        )
        self.assertEqual(code, (ROOT / "examples/tutorial.cpp").read_text().partition("\n")[2])
        done = self.run_program(program="example_tutorial")
        printed = set((done.stdout + done.stderr).splitlines())
        self.assertEqual(set(shown.splitlines()) - printed - {"", "..."}, set())
        (project,) = re.findall(r"^```cmake\n(.*?)^```", page, re.M | re.S)
        built = (ROOT / "tests/consumer/CMakeLists.txt").read_text().splitlines()
        self.assertEqual(set(project.splitlines()) - set(map(str.strip, built)), set())

    def test_an_ir_of_its_own(self):
        output = self.run_program(program="example_own_ir").stdout
        self.assertEqual(output.count("are one call"), 4)
        self.assertIn("gain, argument 0: 0.5 (filter_6) against 0.9 (filter_20)", output)

    def test_eight_marked_layers_have_one_body(self):
        output = self.run_program(program="example_trace").stdout
        self.assertEqual((output.count("aten.linear"), output.count("invoke_subgraph(")), (1, 8))

    def test_the_benchmarks_count_calls_in_a_file(self):
        flags = [
            "--benchmark_format=json",
            "--benchmark_min_time=0.001",
            "--benchmark_filter=warm|fold",
        ]
        warm, folding = json.loads(self.run_program(DEMO, *flags, program="refold_bench").stdout)[
            "benchmarks"
        ]
        self.assertEqual((warm["hits"], warm["misses"]), (folding["nodes"], 0))

    def test_the_benchmarks_end_with_a_table_of_the_cache(self):
        text = "input x: int8[2]; a = aten.neg(x); b = aten.neg(a); c = aten.nonzero(b); return c"
        flags = ["--benchmark_min_time=0.001", "--benchmark_filter=first"]
        output = self.run_program(self.write("m", text), *flags, program="refold_bench").stdout
        self.assertRegex(
            output, r"hit rate\nm/first_pass\S* +1 +1 +1 +33.3%\n  dynamic output shape +1\n$"
        )
        self.assertIn("FILE", self.run_program("--help", program="refold_bench").stdout)
