"""A page leaves out the prose of a section that was not run."""

import re

from nbformat import v4

from reit_study.report.explanations import explained


def test_optional_prose_is_shown_only_if_its_code_showed_something():
    def prose(text, *tags):
        return v4.new_markdown_cell(text, metadata={"tags": list(tags)})

    silent = v4.new_code_cell("")
    table = v4.new_code_cell("", outputs=[v4.new_output("display_data", {"text/html": "table"})])
    cells = [prose("kept"), prose("set a profile", "jupyter-only"), silent]
    cells += [prose("skipped", "optional"), silent]
    cells += [prose("run", "optional"), silent, table]
    shown = [re.sub(r"<.*?>|\n", "", part) for part in explained(cells, ["table"], "")]
    assert shown == ["kept", "run", "table"]
