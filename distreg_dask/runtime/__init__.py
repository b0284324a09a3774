"""Where work runs: executors, Dask, the workers' cache, memory budgets and progress."""
