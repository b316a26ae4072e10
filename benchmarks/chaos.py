"""A long, seeded run of mixed faults. It fails if a row is lost, repeated or changed."""

import argparse
import tempfile
import time

from tests.support.chaos import chaos
from tests.support.servers import Servers
from tests.support.site import Site
from tests.support.tiny import make_tiny

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=40)
arguments = parser.parse_args()
began = time.monotonic()
with Servers() as servers, tempfile.TemporaryDirectory() as folder, Site(folder, servers) as site:
    chaos(site, make_tiny(site.folder / "model"), arguments.seed, arguments.faults)
print(
    f"{arguments.faults} faults in {time.monotonic() - began:.0f} s: every row once, and equal to an undisturbed run's"
)
