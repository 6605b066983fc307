"""The batch script of a job queued by the first release runs this module."""

import sys

from hpcbatch.agent.epilogue import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
