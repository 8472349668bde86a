# They need torch, and --doctest-modules would import them. frameworks.py is slow: run it by name.
collect_ignore = ["frameworks.py", "runs.py"]
