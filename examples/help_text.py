"""Writes two parts of Python's help text that share no paragraph: to calibrate on, and to score."""

from pathlib import Path
from pydoc_data.topics import topics

SCORED_PARAGRAPHS = 400


def main() -> None:
    # Some topics repeat others.
    paragraphs = list(
        dict.fromkeys(" ".join(p.split()) for t in topics.values() for p in t.split("\n\n"))
    )
    Path("scored.txt").write_text("\n".join(paragraphs[:SCORED_PARAGRAPHS]), encoding="utf-8")
    Path("calibration.txt").write_text("\n".join(paragraphs[SCORED_PARAGRAPHS:]), encoding="utf-8")


if __name__ == "__main__":
    main()
