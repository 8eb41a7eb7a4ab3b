"""`Model.summary`: a piecewise linear surrogate of a model, with a few readable rules.

`fitting` evaluates the model on synthetic rows. `partition` splits these rows into boxes at the bin
edges of `feature_bins`, `regression` fits a sparse linear function in each box, and
`unit_corrections` fits each unit's deviation from the result. `rule_set` evaluates and formats the
surrogate of one target, and `summary` combines the targets.
"""

from mtl.tabular.inspection.surrogate.summary import Summary, summarise_model
