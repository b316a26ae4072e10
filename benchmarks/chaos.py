"""A long, seeded run of mixed faults on fake ranks, as root. It fails if a row is lost, repeated or changed."""

import argparse
import tempfile
import time

from tests.support.servers import Servers
from tests.support.site import Site
from tests.support.storm import Storm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    given = parser.parse_args()
    began = time.monotonic()
    with Servers() as servers, tempfile.TemporaryDirectory() as folder, Site(folder, servers, 2) as site:
        storm = Storm(site, given.rows, given.seed)
        storm.run(given.faults)
    for name, count in sorted(storm.landed.items()):
        print(f"{count:5} {name}")
    print(
        f"{storm.landed.total():,} faults landed, the last with {storm.saved_at_last_fault:,} rows saved. "
        f"After {time.monotonic() - began:.0f} s, each of {given.rows:,} rows came back once and unchanged, "
        f"as did those of {len(storm.jobs_of_phases):,} jobs of phases."
    )


if __name__ == "__main__":
    main()
