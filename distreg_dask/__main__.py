"""``python -m distreg_dask`` is the ``distreg`` command."""

from distreg_dask.cli import main

if __name__ == "__main__":
    main()
