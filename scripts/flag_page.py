"""Write docs/flags.md from the settings table.

python -m scripts.flag_page
"""

from pathlib import Path

from tuner.cli.run import flag_sections

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
INTRODUCTION = """# Flags of `tuner run`

Write a flag as `--flag=value` or `--flag value`. The other commands list their flags under `--help`.
`python -m scripts.flag_page` writes this page from the code.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for title, rows in flag_sections().items():
        lines += [f"## {title}", ""]
        for flag, meaning in rows:
            lines.append(f"- `{flag}`: {meaning}")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
