"""`python -m lightning_sdr`, which is also what `torchrun -m` starts."""

from lightning_sdr.cli import main

if __name__ == "__main__":
    main()
