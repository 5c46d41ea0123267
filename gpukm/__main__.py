import sys

from gpukm.cli import main

sys.exit(main())
