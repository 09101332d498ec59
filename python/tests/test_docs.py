"""Runs every example in the README and the docs. One that cannot run here says why in a comment above it."""

import re
import sys

import pytest
from harness import ROOT

BLOCK = re.compile(r"(<!-- not run: .* -->\n)?```(sh|python)\n((?s:.*?))```")
EXAMPLES = [
    pytest.param(language, text, id=f"{page.name}:{text.splitlines()[0][:40]}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for excuse, language, text in BLOCK.findall(page.read_text())
    if not excuse
]
# The programs that stand for the reader's own.
PROGRAMS = ["convert", "fit", "simulate", "bin/optipng"]


@pytest.mark.parametrize(("language", "text"), EXAMPLES)
def test_the_example_runs(cluster, language, text):
    for name in PROGRAMS:
        cluster.write(name, '#!/bin/sh\necho "$@"').chmod(0o755)
    for name, contents in {"train.py": "print('trained')", "inputs.txt": "a\nb\n", "a.png": ""}.items():
        cluster.write(name, contents)
    for name in ("examples", "README.md", "docs"):
        (cluster.home / name).symlink_to(ROOT / name)
    cluster.env["PATH"] += f":{cluster.home}/bin"
    # joblib would start a worker for every CPU, and each imports scikit-learn.
    cluster.add_agent("a", resources="CPU=2" if "joblib" in text else "CPU=32,GPU=8")
    program = ["bash", "-euo", "pipefail"] if language == "sh" else [sys.executable]
    cluster.run(*program, "-c", text.replace("127.0.0.1:7380", cluster.address))


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
