"""Run capsbench from a checkout: `python cli.py --help`."""

from capsbench.cli import main

if __name__ == "__main__":
    main()
