"""`python -m kernel_cookbook`."""

from .cli import start

if __name__ == "__main__":
    start()
