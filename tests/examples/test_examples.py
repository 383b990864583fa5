import re
import runpy
import unittest
from pathlib import Path

from processes import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_ported_script_learns_on_the_npu():
    output = run_python(f"import runpy; runpy.run_path({str(EXAMPLES / 'port_cuda_script.py')!r})")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 20 and "trained on npu:0" in output


def test_the_tests_without_a_mock_pass():
    case = runpy.run_path(str(EXAMPLES / "replace_a_mock.py"))["RmsNormTest"]
    result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(case))
    assert result.testsRun == 3 and result.wasSuccessful()
