# It needs torch, and --doctest-modules would import it.
collect_ignore = ["runs.py"]
