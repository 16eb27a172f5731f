"""The commands, their JSON and their exit codes."""

import json
import os
import pty
import re
import resource
import subprocess

from harness import BIN, DEMO, GRAPH, ROOT, CommandTest, demo_program, members, nodes_of

BROKEN = """symbol s0(hint=2, min=2)
input x: float32[s0, 8]; input w: float32[4, 4]
v = aten.view(x, [-1, 4]); n = aten.sym_size.int(x, 0)
m = aten.mm(x, w) at 'model.py:41'; r = aten.relu(m); c = mylib.f(x)
return v
"""


class Commands(CommandTest):
    def test_propagate_lists_values_and_failures(self):
        answer = self.answer("propagate", self.write("a", BROKEN), "--repeat", 3, code=1)
        values = answer["values"]
        self.assertEqual(
            [values["v"][key] for key in ("shape", "stride", "alias")], [["2*s0", 4], [4, 1], "x"]
        )
        self.assertEqual(values["n"], {"value": "s0"})
        self.assertEqual(
            [values[name]["kind"] for name in "mrc"], ["invalid", "upstream", "no_rule"]
        )
        self.assertRegex(
            values["m"]["error"],
            r"aten.mm: inner.*\[s0, 8\] and \[4, 4\].*model.py:41",
        )
        self.assertEqual((answer["cache"]["misses"], answer["cache"]["hits"]), (2, 4))
        self.assertEqual(set(answer["seconds"]), {"load", "propagate", "warm"})

    def test_analyze_explains_the_odd_layer(self):
        answer = self.answer("analyze", DEMO)
        self.assertEqual(answer["bodies"][0]["modules"], [f"layers.{n}" for n in range(6)])
        (mismatch,) = answer["mismatches"]
        self.assertEqual((mismatch["left"]["value"], mismatch["right"]["value"]), ("0.5", "0.25"))
        self.assertEqual(mismatch["right"]["module"], "layers.3")
        self.assertEqual(self.answer("analyze", DEMO, "--marked-only")["bodies"], [])

    def test_analyze_reports_constraints(self):
        text = "symbol s0(hint=8, min=2); input x: int8[s0]; input w: int8[8]; aten.add(x, w)"
        self.assertIn(
            "x.size(0) is specialised by the guard s0 == 8",
            self.run_program("analyze", self.write("a", text)).stdout,
        )

    def test_fold_inline_and_diff_in_each_format(self):
        for suffix in (".pt2", ".json", ".txt"):
            with self.subTest(suffix):
                left = self.answer("fold", DEMO, "-o", "folded" + suffix)["nodes_left"]
                again = self.answer("analyze", "folded" + suffix)
                self.assertEqual((again["nodes"], again["nodes_left"]), (left, left))
                self.assertFalse(self.answer("diff", DEMO, "folded" + suffix, code=1)["equal"])
                self.run_program("inline", "folded" + suffix, "-o", "flat" + suffix)
                self.run_program("diff", DEMO, "flat" + suffix)

    def test_fold_keeps_members_and_unknown_fields(self):
        program = demo_program()
        for part in (
            program,
            program["graph_module"],
            program["graph_module"]["graph"],
            *nodes_of(program),
        ):
            part["future"] = [1.5, None]
        before = members(DEMO) | {GRAPH: json.dumps(program).encode()}
        self.run_program("fold", self.archive("in.pt2", before), "-o", "in.pt2")
        after = members(self.folder / "in.pt2")
        self.assertEqual(after | {GRAPH: b""}, before | {GRAPH: b""})
        folded = json.loads(after[GRAPH])
        call = next(node for node in nodes_of(folded) if "invoke_subgraph" in node["target"])
        inner = call["inputs"][0]["arg"]["as_graph"]["graph"]["nodes"][0]
        for part in (folded, folded["graph_module"], folded["graph_module"]["graph"], inner):
            self.assertEqual(part["future"], [1.5, None])

    def test_bodies_with_one_name_are_not_trusted(self):
        self.run_program("fold", DEMO, "-o", "folded.json")
        program = json.loads((self.folder / "folded.json").read_text())
        call = [node for node in nodes_of(program) if "invoke_subgraph" in node["target"]][2]
        inner = call["inputs"][0]["arg"]["as_graph"]["graph"]["nodes"]
        next(node for node in inner if "silu" in node["target"])["target"] = (
            "torch.ops.aten.relu.default"
        )
        answer = self.answer(
            "fold", self.write("odd.json", program), "-o", "out.json", "--marked-only"
        )
        self.assertEqual([body["calls"] for body in answer["bodies"]], [5, 1])
        written = nodes_of(json.loads((self.folder / "out.json").read_text()))
        self.assertEqual(
            len(
                {
                    node["inputs"][1]["arg"]["as_string"]
                    for node in written
                    if "invoke" in node["target"]
                }
            ),
            2,
        )

    def test_a_failed_write_leaves_the_earlier_output(self):
        def small_files():
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

        for name in ("out.pt2", "out.txt"):
            self.write(name, "earlier")
            self.refuses(["fold", DEMO, "-o", name], name, limit=small_files)
            self.assertEqual((self.folder / name).read_text(), "earlier")
        self.assertEqual(sorted(os.listdir(self.folder)), ["out.pt2", "out.txt"])

    def test_wrong_usage(self):
        self.refuses(["analyse", DEMO], "not a command", "analyze")
        self.refuses(["fold", DEMO], "--output")
        self.refuses(["fold", DEMO, "-o", ""], "--output", "empty")
        self.refuses(["fold", DEMO, "-o", "a", "--format", "onnx"], "onnx", "pt2")
        for count in ("0", "-1", "1.5", "many", "4294967296"):
            self.refuses(["analyze", DEMO, f"--min-nodes={count}"], "--min-nodes", count)
        self.refuses(["analyze", DEMO, "--logs", "nothing"], "hierarchical_compile")
        self.refuses(["fold", self.write("a", BROKEN), "-o", "b.pt2"], "only from an archive")
        self.refuses(["analyze", self.write("a", BROKEN), "--html", "a"], "would overwrite")

    def test_logs(self):
        self.assertIn(
            "installed body",
            self.run_program("analyze", DEMO, REFOLD_LOGS="hierarchical_compile").stderr,
        )
        self.assertIn("hits", self.run_program("analyze", DEMO, "--logs", "cache").stderr)
        self.assertEqual(
            self.run_program("analyze", DEMO, "--logs", "cache", REFOLD_LOGS_OUT="log").stderr, ""
        )
        self.assertIn("hits", (self.folder / "log").read_text())

    def test_names_cannot_drive_the_terminal(self):
        text = json.dumps(demo_program()).replace("layers.3", "layers\\u001b[2J\\n\\u009b.3")
        path = self.write("a.json", text)
        for command in (["analyze"], ["analyze", "--json"], ["print"]):
            done = self.run_program(*command, path, "--logs", "hierarchical_compile")
            self.assertIn("[2J", done.stdout)
            self.assertNotRegex(done.stdout + done.stderr, "[\x1b\x9b]")

    def test_colour_is_for_terminals(self):
        reader, writer = pty.openpty()
        subprocess.run(
            [BIN / "refold", "analyze", DEMO], stdout=writer, env={"TERM": "xterm"}, check=True
        )
        self.assertIn(b"\x1b[1m", os.read(reader, 4096))
        os.close(reader)
        os.close(writer)

    def test_ops_agrees_with_the_docs(self):
        names = self.run_program("ops").stdout.split()
        page = (ROOT / "docs/operators.md").read_text()
        self.assertIn(f"{len(names):,} operators", page)
        families = {name.removeprefix("aten.").split(".")[0] for name in names} | {
            name.split(".")[-1] for name in names
        }
        table = page.split("| Family |")[1].split("\n\n")[0]
        self.assertEqual(set(re.findall(r"`(\w+)`", table)) - families, set())
