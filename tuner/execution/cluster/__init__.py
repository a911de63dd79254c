"""The executor that runs jobs on Dask workers. Only this package imports Dask."""
