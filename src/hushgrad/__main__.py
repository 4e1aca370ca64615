"""`python -m hushgrad`."""

from hushgrad.cli import main

if __name__ == "__main__":
    main()
