"""`python -m algosel`."""

from algosel.cli import main

if __name__ == "__main__":
    main()
