import runpy
from pathlib import Path


def test_the_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[3] / "tools/coverage_table.py"))
    assert script["PAGE"].read_text() == script["render"](), "run python tools/coverage_table.py"
