import re
from pathlib import Path

from tests.support.serving import ROOT


def named(pattern, paths):
    return {name for path in paths for name in re.findall(pattern, path.read_text(), re.M)}


def test_every_finding_has_a_test_that_follows_its_advice():
    findings = named(r'Finding\(\s*(?:id=)?"(\w+)"', (ROOT / "corkserve").rglob("*.py"))
    followed = named(r'^@follows\("(\w+)"\)', Path(__file__).parent.glob("test_*.py"))
    assert findings and findings == followed
