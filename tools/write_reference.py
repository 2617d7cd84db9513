"""Write docs/reference.md from the settings classes: python tools/write_reference.py"""

from pathlib import Path

from ssl3d.cli.reference import sections_of

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
COMMANDS = ("pretrain", "evaluate", "grid", "data generate", "import")
OPENING = """\
# Settings reference

Every `key=value` that the commands take. A command's `--help` shows its part, with the settings of your
plugins. [Settings](settings.md) tells how they work together. `python tools/write_reference.py` makes this
page from the settings classes."""


def page() -> str:
    lines = [OPENING]
    for command in COMMANDS:
        lines.append(f"\n## ssl3d {command}")
        for title, settings in sections_of(command.split()[-1], plugins=False):
            lines += [f"\n### {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
            lines += [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in settings]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
