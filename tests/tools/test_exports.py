"""What is read from an export, what is written, and what may never be overwritten."""

import json
import os

from harness import DEMO, GRAPH, CommandTest, demo_program, members, nodes_of

WEIGHT = "archive/data/weights/weight_0"


class Reading(CommandTest):
    def test_what_is_not_understood_keeps_copies_apart(self):
        changes = {
            'custom={"stage": 1}': lambda node: node["metadata"].update(custom='{"stage": 1}'),
            'placement="gpu"': lambda node: node["metadata"].update(placement="gpu"),
            "future=[1]": lambda node: node.update(future=[1]),
            "arguments[0].donated=true": lambda node: node["inputs"][0].update(donated=True),
            "": lambda node: node["metadata"].update(
                from_node="[]", torch_fn="a;b", custom='{"refold_module": "a"}'
            ),
        }
        for annotation, change in changes.items():
            program = demo_program()
            change(next(node for node in nodes_of(program) if node["name"] == "silu"))
            text = self.run_program("print", self.write("a.json", program)).stdout
            with self.subTest(annotation):
                self.assertEqual(" annotation " in text, bool(annotation))
                for path in ("a.json", self.write("a.txt", text)):
                    answer = self.answer("diff", DEMO, path, code=int(bool(annotation)))
                    if annotation:
                        self.assertEqual(answer["mismatch"]["right"]["value"], annotation)

    def test_the_record_stands_in_when_a_rule_declines(self):
        def record(*sizes):
            return {
                "dtype": 7,
                "sizes": [{"as_int": size} for size in sizes],
                "strides": [{"as_int": 1} for _ in sizes],
            }

        def node(target, result, **arguments):
            return {
                "target": f"torch.ops.aten.{target}",
                "inputs": [{"name": name, "arg": arg} for name, arg in arguments.items()],
                "outputs": [result],
            }

        x, y = ({"as_tensor": {"name": name}} for name in "xy")
        attention = node("scaled_dot_product_attention.default", y, query=x, key=x, value=x)
        sparse = node("zeros.default", y, size={"as_ints": [3]}, layout={"as_layout": 1})
        for device, declined in [("mps", attention), ("xpu", attention), ("cpu", sparse)]:
            on_device = {"device": {"type": device}}
            tensors = {"x": record(1, 2, 4, 8) | on_device, "y": record(3) | on_device}
            graph = {"inputs": [x], "outputs": [y], "nodes": [declined], "tensor_values": tensors}
            program = {"schema_version": {"major": 8}, "graph_module": {"graph": graph}}
            answer = self.answer("propagate", self.write("a.json", program))
            self.assertEqual(answer["values"]["y"]["shape"], [3])
            self.assertEqual(sum(answer["cache"]["bypasses"].values()), 1)

        # The file's u0 is not the symbol that a rule has given that name.
        tensors["y"]["sizes"] = [{"as_expr": {"expr_str": "Symbol('u0', integer=True)"}}]
        graph["nodes"].insert(0, node("nonzero.default", {"as_tensor": {"name": "n"}}, self=x))
        values = self.answer("propagate", self.write("a.json", program))["values"]
        self.assertEqual(values["n"]["shape"], ["u0", 4])
        self.assertRegex(values["y"]["shape"][0], "^u[1-9]$")

    def test_text_without_a_return_gets_a_warning(self):
        text = self.run_program("print", DEMO).stdout
        self.assertEqual(self.run_program("analyze", self.write("a", text)).stderr, "")
        cut = self.write("a", text[: text.rindex("return")])
        self.assertIn("may have been cut short", self.run_program("analyze", cut).stderr)


class Writing(CommandTest):
    def test_folding_again_gives_the_same_file(self):
        self.run_program("fold", DEMO, "-o", "a.json")
        self.run_program("fold", "a.json", "-o", "b.json")
        names = [
            [node["inputs"][1] for node in nodes_of(program) if "invoke" in node["target"]]
            for program in (json.loads((self.folder / f"{n}.json").read_text()) for n in "ab")
        ]
        self.assertEqual(*names)
        self.assertRegex(names[0][0]["arg"]["as_string"], "^subgraph_0_[0-9a-f]{20}$")

    def test_an_old_pytorch_gets_a_warning(self):
        for version, warning in {
            "2.7.1": "cannot run",
            "2.9.0": "cannot train",
            "2.10.0": "",
        }.items():
            self.write("a.json", demo_program() | {"torch_version": version})
            said = self.run_program("fold", "a.json", "-o", "b.json").stderr
            self.assertIn(warning, said)
            self.assertEqual(bool(said), bool(warning))
            self.assertEqual(self.run_program("inline", "b.json", "-o", "c.json").stderr, "")

    def test_an_archive_that_pytorch_could_not_load_is_refused(self):
        for name in (WEIGHT, "archive/archive_format", "archive/data/sample_inputs/model.pt"):
            rest = {member: data for member, data in members(DEMO).items() if member != name}
            self.refuses(["fold", self.archive("a.pt2", rest), "-o", "b.pt2"], name, "missing")
        short = self.archive("a.pt2", members(DEMO) | {WEIGHT: b"cut"})
        self.refuses(["fold", short, "-o", "b.pt2"], WEIGHT, "has 3 bytes")
        whole = self.archive("a.pt2", members(DEMO) | {"archive/extra/a": b"intact"}).read_bytes()
        self.write("a.pt2", whole.replace(b"intact", b"broken"))
        self.refuses(["fold", "a.pt2", "-o", "b.pt2"], "input is damaged")
        self.assertEqual(os.listdir(self.folder), ["a.pt2"])

    def test_weights_are_never_overwritten(self):
        self.write("m.pt2", DEMO.read_bytes())
        for name, contents in members(DEMO).items():
            self.write(f"unzipped/{name}", contents)
        for source, target in [("m.pt2", "m.pt2"), ("unzipped", f"unzipped/{WEIGHT}")]:
            before = (self.folder / target).read_bytes()
            os.symlink(target, self.folder / f"soft-{source}")
            os.link(self.folder / target, self.folder / f"hard-{source}")
            for path in (target, f"./{target}", f"soft-{source}", f"hard-{source}"):
                for command, form in [("fold", "text"), ("inline", "json")]:
                    self.refuses([command, source, "-o", path, "--format", form], "destroy")
                self.refuses(["analyze", source, "--html", path], "would overwrite")
            self.assertEqual((self.folder / target).read_bytes(), before)
        self.refuses(["fold", "unzipped", "-o", f"unzipped/{WEIGHT}"], "destroy")
        self.run_program("fold", "unzipped", "-o", f"unzipped/{GRAPH}")

    def test_the_page_and_the_program_are_written_together_or_not_at_all(self):
        os.symlink("out.pt2", self.folder / "link")
        for page in ("missing/a.html", "/dev/full", "./out.pt2", "link"):
            self.refuses(["fold", DEMO, "-o", "out.pt2", "--html", page], page)
        self.refuses(["fold", DEMO, "-o", "missing/out.pt2", "--html", "a.html"], "missing")
        self.assertEqual(os.listdir(self.folder), ["link"])
