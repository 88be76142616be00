"""Writes the table at the end of docs/explain.md from src/explain/rules.txt."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = "| Id | What is wrong |\n|---|---|\n"


def first_sentence(summary: str) -> str:
    """Without its optional parts and its full stop."""
    return re.split(r"(?<!\.)\. ", re.sub(r"\[.*?\]", "", summary) + " ")[0]


def main() -> None:
    rules = (ROOT / "src/explain/rules.txt").read_text(encoding="utf-8")
    summaries: dict[str, str] = {}
    for cause, summary in re.findall(r"^cause (.+)\n  summary (.+)$", rules, re.MULTILINE):
        summaries.setdefault(cause, summary)
    rows = "".join(f"| `{cause}` | {first_sentence(summary)} |\n" for cause, summary in summaries.items())
    manual = ROOT / "docs/explain.md"
    manual.write_text(manual.read_text(encoding="utf-8").split(HEADER)[0] + HEADER + rows, encoding="utf-8")


if __name__ == "__main__":
    main()
