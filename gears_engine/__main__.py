import sys

from gears_engine.cli import main

sys.exit(main())
