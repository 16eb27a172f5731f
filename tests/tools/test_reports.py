"""The reports of real architectures: whole, and with one difference planted in one layer.

They need the exports in ../shared/data/models.tar.xz. REFOLD_UPDATE=1 writes the golden files anew.
"""

import os
import random
import re
import tarfile
import tempfile
import unittest
from pathlib import Path

from harness import ROOT, CommandTest

MODELS = ROOT.parent / "shared/data/models.tar.xz"
GOLDEN = Path(__file__).with_name("golden")
# Layers of which the model has at least three alike.
PLANTED_IN = {
    "bert.core": r"model\.encoder\.layer\.\d",
    "convnext.static": r"model\.encoder\.stages\.\d\.layers\.\d",
    "gemma2.static": r"model\.layers\.\d",
    "gpt2.dynamic": r"model\.h\.\d",
    "llama.dynamic": r"model\.layers\.\d",
    "mixtral.static": r"model\.layers\.\d",
    "resnet.static": r"model\.encoder\.stages\.[12]\.layers\.[1-9]",
    "swin.static": r"model\.encoder\.layers\.1\.blocks\.\d",
    "whisper.static": r"model\.(?:en|de)coder\.layers\.\d",
}
WEIGHT = r"^input (p_\w+): float32"


# For each kind, the lines that can carry it, and for one of them the new text of the match, the
# field, the usual value and the planted one.
KINDS = {
    "operator": (
        r"= aten\.(add|mul)(_?)\.Tensor\(",
        lambda m: (f"= aten.sub{m[2]}.Tensor(", "operator", f"aten.{m[1]}", "aten.sub"),
    ),
    "extra operator": (
        r"^(\w+)( = aten\.(?:linear|addmm|conv2d)\(.*?)( at .*)",
        lambda m: (
            f"planted{m[2]}{m[3]}\n{m[1]} = aten.erf(planted){m[3]}",
            "operator",
            "nothing",
            "aten.erf",
        ),
    ),
    "constant": (
        r"= aten\.add_?\.Tensor\((\w+, [a-z]\w*)\)",
        lambda m: (f"{m[0][:-1]}, alpha=3)", "alpha", "1", "3"),
    ),
    "wiring": (
        r"= aten\.add\.Tensor\(([a-z]\w*), ([a-z]\w*)\)",
        lambda m: (f"= aten.add.Tensor({m[2]}, {m[2]})", "argument self", "(", m[2]),
    ),
    "settings": (
        r"= aten\.(?:linear|addmm|conv2d)\(.*\)(?= at )",
        lambda m: (f"{m[0]} with(grad_enabled=False)", "grad_enabled", "True", "False"),
    ),
    "dtype": (
        WEIGHT + r"(?=\[\d+\])",
        lambda m: (f"input {m[1]}: float16", "dtype", "float32", "float16"),
    ),
    "stride": (WEIGHT + r"\[\d+\]", lambda m: (f"{m[0]} strides [2]", "stride 0", "1", "2")),
    "requires_grad": (
        WEIGHT + r"(\[.*\]) grad",
        lambda m: (f"input {m[1]}: float32{m[2]}", "requires_grad", "True", "False"),
    ),
}


@unittest.skipUnless(MODELS.exists(), f"there is no {MODELS}")
class RealModels(CommandTest):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.models = Path(scratch.name)
        wanted = {*PLANTED_IN, *(path.stem for path in GOLDEN.iterdir())}
        with tarfile.open(MODELS, "r|xz") as archive:
            for member in archive:
                if (name := Path(member.name)).stem in wanted:
                    (cls.models / name.name).write_bytes(archive.extractfile(member).read())

    def test_golden_reports(self):
        for path in sorted(GOLDEN.iterdir()):
            text = self.run_program("analyze", self.models / f"{path.stem}.pt2").stdout
            # The counts of the cache change with every new rule.
            text = text.removeprefix(f"{self.models}/").partition("\nDispatch cache:")[0]
            if os.environ.get("REFOLD_UPDATE"):
                path.write_text(text)
            with self.subTest(path.stem):
                self.assertEqual(text, path.read_text())

    def is_found(self, lines, at, layer, change):
        """None if the model does not run with this change."""
        found = re.search(change[0], lines[at])
        text, field, usual, planted = change[1](found)
        line = lines[at][: found.start()] + text + lines[at][found.end() :]
        path = self.write("planted", "\n".join([*lines[:at], line, *lines[at + 1 :]]))
        try:
            entries = self.answer("analyze", path)["mismatches"]
        except AssertionError:
            return None
        odd = [[c for it in entry["variants"][1:] for c in it["copies"]] for entry in entries]
        return (
            odd == [[layer]]
            and field in entries[0]["path"]
            and usual in entries[0]["left"]["value"]
            and planted in entries[0]["right"]["value"]
        )

    def test_a_planted_difference_is_the_only_entry(self):
        seed = int(os.environ.get("REFOLD_SEED", "0"))
        choose, cases, missed = random.Random(seed), dict.fromkeys(KINDS, 0), []
        for model, layers in PLANTED_IN.items():
            lines = self.run_program("print", self.models / f"{model}.pt2").stdout.splitlines()
            homes = {}
            for at, line in enumerate(lines):
                if found := re.search(f'module "({layers})[."]', line):
                    homes[at] = homes[found[1].replace(".", "_")] = found[1]
            used = set(re.findall(r"[( ](p_\w+)[,)]", "\n".join(lines)))
            weight = re.compile(r"input (p_({})_\w+)".format(layers.replace("\\.", "_")))
            for at, line in enumerate(lines):
                found = weight.match(line)
                if found and found[1] in used:
                    homes[at] = homes[found[2]]
            for kind, change in KINDS.items():
                places = [
                    at for at, it in enumerate(lines) if at in homes and re.search(change[0], it)
                ]
                for at in choose.sample(places, min(len(places), 2)):
                    is_found = self.is_found(lines, at, homes[at], change)
                    cases[kind] += is_found is not None
                    if is_found is False:
                        missed.append(f"{model}, {kind}: {lines[at]}")
        print(f"{len(missed)} of {sum(cases.values())} missed", cases, *missed, sep="\n")
        self.assertGreaterEqual(min(cases.values()), 4, cases)
        self.assertLessEqual(len(missed), 0.05 * sum(cases.values()))


if __name__ == "__main__":
    unittest.main()
