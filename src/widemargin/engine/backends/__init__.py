"""Where rows and gradients live, other than local memory: on Dask workers, or on a GPU."""
