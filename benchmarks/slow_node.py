"""One node of three is 4 times slower. How close does the run come to the ideal time?"""

import argparse
import time

from harness import FAKE, project_on_cluster, questions, unbroken

WINDOW, FAST, SLOW = 32, 0.25, 1.0  # requests at once; seconds for each

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=12000)
options = parser.parse_args()
ideal = options.rows / (WINDOW * (2 / FAST + 1 / SLOW))

for rebalance in (True, False):
    with project_on_cluster(3) as (project, _):
        project.env |= {"FAKE_DELAY": str(FAST), "FAKE_DELAY_node3": str(SLOW), "FAKE_TOGETHER": "3"}
        engine = {"name": FAKE, "max_in_flight": WINDOW}
        rows = project.write(questions(options.rows), engine=engine, rebalance=rebalance)
        project.cli("submit", "--nodes", 3, "--wait")
        released = time.time()
        assert project.exported() == unbroken(rows)
        # From when all three engines have a request to the last commit. The test cluster's nodes share one clock.
        finished = max(path.stat().st_ctime for path in project.out.glob("data/*"))
        seconds = finished - project.events("asked")[-1]["time"]
        print(f"rebalance {rebalance}: {seconds:.1f} s, which is {seconds / ideal:.2f} of the ideal {ideal:.1f} s")
        print(f"  the job was out of the queue {released - finished:.1f} s after its last commit")
