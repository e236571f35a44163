import sys

from gears_bench.cli import main

sys.exit(main())
