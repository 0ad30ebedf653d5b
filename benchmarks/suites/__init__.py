"""One module for each suite.

`steps(plan)` yields a `Step` for each workload, and `tables(results)` yields Markdown from those
steps' figures. A suite that is in the opening table also has `comparisons(results)`.
"""
