"""Opens `analyze --html` pages in headless Chromium, and asserts on what it shows."""

import json
import subprocess
import unittest
from html.parser import HTMLParser

from harness import CommandTest, demo_program


class Page(HTMLParser):
    def __init__(self, dom):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(dom)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.append(dict(attrs))

    def handle_data(self, data):
        self.text += data


class Pages(CommandTest):
    def page_of(self, program):
        self.run_program("analyze", self.write("program", program), "--html", "page.html")
        browser = [
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            f"--user-data-dir={self.folder}/profile",
        ]
        done = subprocess.run(
            [*browser, "--dump-dom", (self.folder / "page.html").as_uri()],
            capture_output=True,
            text=True,
            check=True,
            timeout=120,
        )
        return Page(done.stdout)

    def test_names_are_only_displayed(self):
        name = "</script><img src=x onerror=alert(1)>"
        page = self.page_of(json.dumps(demo_program()).replace("layers.", f"{name}."))
        for shown in (f"{name}.3 differs", "134 nodes", "0.25", "export_demo.py:39", "aten.linear"):
            self.assertIn(shown, page.text)
        self.assertFalse({"script", "img", "link"} & set(page.tags))

    def test_the_odd_layer_of_800_links_to_its_marked_line(self):
        nodes = (
            f"v{n + 1} = aten.mul(v{n}, {77 if n == 5174 else n % 10}) module 'h.{n // 10}'\n"
            for n in range(8000)
        )
        page = self.page_of(f"input v0: float32[2]\n{''.join(nodes)}return v8000")
        tiles = [it for it in page.attributes if it.get("class") == "tile layer"]
        (link,) = [it for it in tiles if "href" in it]
        self.assertEqual((len(tiles), link["title"][:6]), (800, "h.517:"))
        self.assertIn({"id": link["href"][1:]}, page.attributes)
        self.assertEqual(page.attributes.count({"class": "differs"}), 1)
        self.assertIn("v5175 = aten.mul.Tensor(v5174, 77)", page.text)

    def test_a_hundred_thousand_nodes_make_a_small_page(self):
        nodes = (f"v{n + 1} = aten.mul(v{n}, {n % 10 if n % 10 else n})\n" for n in range(100_000))
        page = self.page_of(f"input v0: float32[2]\n{''.join(nodes)}return v100000")
        self.assertIn("100,000 nodes", page.text)
        self.assertLess(len(page.tags), 10_000)


if __name__ == "__main__":
    unittest.main()
