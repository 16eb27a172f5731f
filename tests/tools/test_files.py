"""Ordinary files just work, and each bad one gets one message that names its cause."""

import json
import os
import resource
import stat
import struct
import subprocess
import unittest
import zipfile

from harness import BIN, DEMO, GRAPH, CommandTest, demo_program, members, nodes_of

FLAT_GRAPH = "serialized_exported_program.json"
IS_SANITIZED = b"__asan_init" in (BIN / "refold").read_bytes()


def little_memory():
    resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))


class OrdinaryFiles(CommandTest):
    def same_as_demo(self, path, *flags):
        self.assertEqual(
            self.answer("analyze", path, *flags)["bodies"], self.answer("analyze", DEMO)["bodies"]
        )

    def test_an_unzipped_folder(self):
        for name, contents in members(DEMO).items():
            self.write(f"un zipped é/{name}", contents)
        for path in ("un zipped é", f"un zipped é/{GRAPH.split('/')[0]}"):
            self.same_as_demo(path)
            self.run_program("fold", path, "-o", "out.pt2")
            self.assertEqual(set(members(self.folder / "out.pt2")), set(members(DEMO)))

    def test_an_archive_zipped_again(self):
        moved = {"other/" + name.split("/", 1)[1]: data for name, data in members(DEMO).items()}
        extra = {"__MACOSX/other/models/._model.json": "junk", "other/.DS_Store": "", "other/": ""}
        self.same_as_demo(self.archive("a.zip", extra | moved, zipfile.ZIP_DEFLATED))

    def test_deflated_json_stays_deflated(self):
        other = GRAPH.replace("models/model.json", "extra/other.json")
        source = self.archive("a.pt2", members(DEMO) | {other: "[]"}, zipfile.ZIP_DEFLATED)
        self.run_program("fold", source, "-o", "deflated.pt2")
        self.run_program("fold", DEMO, "-o", "stored.pt2")
        want = members(self.folder / "stored.pt2") | {other: b"[]"}
        self.assertEqual(members(self.folder / "deflated.pt2"), want)
        with zipfile.ZipFile(self.folder / "deflated.pt2") as folded:
            deflated = [it.filename for it in folded.infolist() if it.compress_type]
            self.assertEqual(deflated, folded.namelist()[-len(deflated) :])
            self.assertEqual(set(deflated), {name for name in want if name.endswith(".json")})

    def test_a_record_that_is_never_read_must_be_json_too(self):
        program = demo_program()
        program["graph_module"]["graph"]["tensor_values"]["unused"] = {"sizes": [12345]}
        self.same_as_demo(self.write("a.json", program))
        text = json.dumps(program).replace("[12345]", "[12345,]")
        self.refuses(["analyze", self.write("a.json", text)], "truncated or malformed")

    def test_several_models(self):
        path = self.archive(
            "a.pt2", members(DEMO) | {GRAPH.replace("model.json", "draft.json"): "{"}
        )
        self.refuses(["analyze", path], "'model'", "'draft'", "--model")
        self.same_as_demo(path, "--model", "model")

    def test_json_as_other_tools_write_it(self):
        program = demo_program() | {"schema_version": {"major": 8, "minor": 99}, "future": 1}
        text = json.dumps(program, indent=1, sort_keys=True).replace("\n", "\r\n")
        self.same_as_demo(self.write("model", "\ufeff" + text))

    def test_text_with_a_mark_and_other_line_ends(self):
        text = "\ufeff# a comment\n" + self.run_program("print", DEMO).stdout
        for end in ("\r\n", "\r"):
            self.same_as_demo(self.write("model.pt2", text.replace("\n", end)))

    def test_files_among_an_unzipped_export_do_not_travel_with_it(self):
        for name, contents in members(DEMO).items():
            self.write(name, contents)
        root = GRAPH.split("/")[0]
        for name in (".env", "versions.txt", "notes/todo"):
            self.write(f"{root}/{name}", "private")
        self.assertIn("and 2 more", self.run_program("fold", root, "-o", "out.pt2").stderr)
        self.assertEqual(set(members(self.folder / "out.pt2")), set(members(DEMO)))

    def test_an_archive_is_not_replaced_by_one_that_lacks_its_other_files(self):
        contents = members(DEMO) | {"notes.txt": b"the only copy"}
        path = self.archive("a.pt2", contents)
        self.refuses(["fold", path, "-o", path], "notes.txt", "another name")
        self.assertEqual(members(path), contents)
        self.assertIn("left out 'notes.txt'", self.run_program("fold", path, "-o", "b.pt2").stderr)

    def test_the_layout_and_bare_floats_of_pytorch_2_6(self):
        text = json.dumps(demo_program()).replace('{"as_float": 0.25}', '{"as_float": -Infinity}')
        flat = {
            f"serialized_{name}.pt": "" for name in ("state_dict", "constants", "example_inputs")
        }
        flat |= {"serialized_exported_program.json": text, "version": "8.2"}
        outer = self.archive("old.pt2", {f"./old/{name}": data for name, data in flat.items()})
        self.run_program("fold", outer, "-o", "out.pt2")
        self.assertEqual(set(members(self.folder / "out.pt2")), set(flat))
        self.assertIn(
            b":-Infinity}", members(self.folder / "out.pt2")["serialized_exported_program.json"]
        )

    @unittest.skipIf(IS_SANITIZED, "the sanitizer reserves more address space than the limit")
    def test_weights_do_not_pass_through_memory(self):
        path = self.archive("big.pt2", members(DEMO))
        with (
            zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as big,
            big.open("archive/data/weights/big", "w", force_zip64=True) as weight,
        ):
            for _ in range(300):
                weight.write(bytes(1 << 20))
        self.run_program("fold", path, "-o", "out.pt2", limit=little_memory)
        with zipfile.ZipFile(self.folder / "out.pt2") as folded:
            self.assertEqual(folded.getinfo("archive/data/weights/big").file_size, 300 << 20)


class Permissions(CommandTest):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.umask, os.umask(0o022))

    def mode(self, name):
        return stat.S_IMODE((self.folder / name).stat().st_mode)

    def test_a_new_output_has_those_of_its_input_less_the_umask(self):
        inputs = {
            "pt2": DEMO.read_bytes(),
            "json": members(DEMO)[GRAPH],
            "txt": self.run_program("print", DEMO).stdout,
        }
        for kind, contents in inputs.items():
            for given, wanted in {0o600: 0o600, 0o440: 0o440, 0o666: 0o644}.items():
                name = f"{given:o}.{kind}"
                self.write(name, contents).chmod(given)
                self.run_program("fold", name, "-o", f"f{name}", "--html", f"{name}.html")
                self.run_program("inline", name, "-o", f"i{name}")
                with self.subTest(name):
                    modes = {self.mode(made) for made in (f"f{name}", f"i{name}", f"{name}.html")}
                    self.assertEqual(modes, {wanted})

    def test_an_unzipped_export_is_as_private_as_any_part_of_it(self):
        for number, part in enumerate(["", GRAPH, GRAPH.split("/")[0] + "/data"]):
            for name, contents in members(DEMO).items():
                self.write(f"{number}/{name}", contents)
            (self.folder / str(number) / part).chmod(0o700)
            self.run_program("fold", number, "-o", f"{number}.pt2")
            self.assertEqual(self.mode(f"{number}.pt2"), 0o600, part)

    def test_an_output_that_exists_keeps_its_own(self):
        output = self.write("out.pt2", "")
        output.chmod(0o660)
        group = 12345 if os.geteuid() == 0 else max([*os.getgroups(), os.getegid()])
        os.chown(output, -1, group)
        self.run_program("fold", DEMO, "-o", output)
        self.assertEqual((self.mode("out.pt2"), output.stat().st_gid), (0o660, group))

    @unittest.skipIf(os.geteuid() == 0, "root may write to any file")
    def test_a_read_only_output_is_not_replaced(self):
        self.write("out.pt2", "kept").chmod(0o444)
        self.refuses(["fold", DEMO, "-o", "out.pt2"], "Permission denied")


class BadFiles(CommandTest):
    def test_another_schema_is_refused_with_both_versions_and_a_way_out(self):
        for version, parts in [
            ({"major": 9, "minor": 1}, ["9.1 is too new", "upgrade refold"]),
            ({"major": 7, "minor": 3}, ["7.3 is too old", "export the model again"]),
            (2, ["2 is too old", "export the model again"]),
        ]:
            graph = json.dumps({"schema_version": version, "graph_module": "of another shape"})
            for contents in (members(DEMO) | {GRAPH: graph}, {FLAT_GRAPH: graph}):
                self.refuses(["analyze", self.archive("a.pt2", contents)], "version 8", *parts)

    def test_files_of_other_kinds(self):
        cases = {
            "No such file": "missing",
            "is empty": self.write("empty", ""),
            "truncated or damaged": self.write("cut.pt2", DEMO.read_bytes()[:5000]),
            "truncated or malformed": self.write("cut.json", members(DEMO)[GRAPH][:5000]),
            "version 99 of the text form is too new": self.write("new.txt", "refold 99\n"),
        }
        foreign = {
            "checkpoint from torch.save": self.archive("a.pt", {"a/data.pkl": "", "a/version": ""}),
            "TorchScript": self.archive(
                "b.pt", {"b/data.pkl": "", "b/constants.pkl": "", "b/code/m.py": ""}
            ),
            "compiled code": self.archive("c.pt2", {"c/data/aotinductor/model/m.so": ""}),
            "ONNX": self.write("d.onnx", b"\x08\x08\x12\x07pytorch"),
            "not an exported program": self.write("config.json", {"hidden_size": 8}),
        }
        for cause, path in (cases | foreign).items():
            with self.subTest(cause):
                self.refuses(
                    ["analyze", path],
                    str(path),
                    cause,
                    "torch.export.save" if cause in foreign else "",
                )

    def test_a_damaged_member(self):
        data = self.archive("a.pt2", members(DEMO)).read_bytes()
        self.refuses(
            [
                "analyze",
                self.write("a.pt2", data.replace(b'"as_float": 0.25', b'"as_float": 0.35')),
            ],
            "CRC",
        )

    def test_broken_graphs_name_the_node(self):
        def operand(node):
            return node["inputs"][0]["arg"]

        damages = {
            "'nowhere' is not defined": lambda node: operand(node)["as_tensor"].update(
                name="nowhere"
            ),
            "'silu' is not defined": lambda node: operand(node)["as_tensor"].update(name="silu"),
            "'tokens' is defined twice": lambda node: node["outputs"][0]["as_tensor"].update(
                name="tokens"
            ),
            "'self' is missing": lambda node: node["inputs"].clear(),
            "2 results": lambda node: node["outputs"].append({"as_tensor": {"name": "more"}}),
            "'as_quaternion' is unknown": lambda node: node["inputs"][0].update(
                arg={"as_quaternion": 1}
            ),
        }
        for cause, damage in damages.items():
            program = demo_program()
            damage(next(node for node in nodes_of(program) if node["name"] == "silu"))
            with self.subTest(cause):
                self.refuses(["analyze", self.write("a.json", program)], "node 'silu'", cause)

    def test_impossible_sizes_name_the_input(self):
        for cause, sizes in {
            "negative": [-1],
            "overflows": [1 << 40, 1 << 40],
            "limit of 256": [1] * 257,
        }.items():
            program = demo_program()
            extents = {
                "sizes": [{"as_int": n} for n in sizes],
                "strides": [{"as_int": 1}] * len(sizes),
            }
            program["graph_module"]["graph"]["tensor_values"]["tokens"].update(extents)
            with self.subTest(cause):
                self.refuses(["analyze", self.write("a.json", program)], "'tokens'", cause)

    def test_limits_are_named_at_once(self):
        limit = None if IS_SANITIZED else little_memory
        bomb = bytearray(self.archive("a.pt2", {GRAPH: "{}"}, zipfile.ZIP_DEFLATED).read_bytes())
        struct.pack_into("<I", bomb, bomb.index(b"PK\1\2") + 24, 0xF000_0000)
        self.refuses(["analyze", self.write("a.pt2", bytes(bomb))], "max_graph_bytes", limit=limit)
        self.refuses(
            ["analyze", self.write("a.json", "[" * 5000 + "]" * 5000)], "nesting", limit=limit
        )

        def nested(depth, calls):
            bodies = (
                f"graph g{n + 1}(a) {{ {f'invoke_subgraph(@g{n}, a);' * calls} return a }}\n"
                for n in range(depth)
            )
            return self.write(
                "a.txt",
                f"graph g0(a) {{ return a }}\n{''.join(bodies)}"
                f"input x: bool[]; invoke_subgraph(@g{depth}, x); return",
            )

        self.refuses(["analyze", nested(70, 1)], "limit of 64", limit=limit)
        self.refuses(["inline", nested(40, 2), "-o", "b.txt"], "max_nodes", limit=limit)
        self.assertEqual(self.answer("analyze", nested(40, 2), limit=limit)["nodes_left"], 81)

    def test_a_full_disk_is_reported(self):
        with open("/dev/full", "w") as full:
            done = subprocess.run(
                [BIN / "refold", "print", DEMO], stdout=full, stderr=subprocess.PIPE, text=True
            )
        self.assertEqual((done.returncode, done.stderr.count("\n")), (2, 1))
