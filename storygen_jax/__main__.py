import sys

from storygen_jax.cli import main

sys.exit(main())
