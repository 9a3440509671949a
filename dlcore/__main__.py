"""`python -m dlcore`."""

from dlcore.cli import main

raise SystemExit(main())
