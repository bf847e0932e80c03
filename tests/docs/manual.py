"""Reads the manual's pages: their prose, headings and code blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^(<!-- not run: .+ -->\n+)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
# These build, install or deploy, which takes minutes or a cluster.
SET_UP = re.compile(
    r"^(\./dev|\.ci/run|pip|git|cmake|rattler-build|micromamba|docker|kubectl|sbatch) ",
    re.MULTILINE,
)
OTHER_MACHINE = re.compile(r"(?<![\w.-])(?!localhost:|127\.0\.0\.1:)[\w.-]+:\d{4,5}\b")


@dataclass
class Block:
    line: int
    language: str
    code: str
    excused: bool

    @property
    def runs_here(self):
        sets_up = self.language == "sh" and SET_UP.search(self.code)
        return not (self.excused or sets_up or OTHER_MACHINE.search(self.code))


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        text = path.read_text()
        self.prose = FENCE.sub("", text)
        self.blocks = [
            Block(text.count("\n", 0, m.start(3)) + 1, m[2], m[3], bool(m[1]))
            for m in FENCE.finditer(text)
        ]

    def runnable(self, language):
        return [b for b in self.blocks if b.language == language and b.runs_here]

    def anchors(self):
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def links(self):
        """Those within the repository."""
        targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", self.prose))
        return [target for target in targets if "://" not in target]

    def command_lines(self):
        """From shell blocks, run or not, and from code in the prose."""
        shell = "".join(b.code for b in self.blocks if b.language == "sh").replace("\\\n", "")
        lines = [line.partition("#")[0] for line in shell.splitlines()]
        return lines + re.findall(r"`([^`\n]+)`", self.prose)


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
