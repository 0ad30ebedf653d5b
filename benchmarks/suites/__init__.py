"""One module for each suite, with two generators.

`measurements(plan)` yields a workload's name, its contenders joined by `+`, the model folder that
must exist, and a function that returns the figures. `tables(results)` yields Markdown.
"""
